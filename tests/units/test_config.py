import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.config.file import read_config
from hostler_common.config.settings import Config
from hostler_common.config.values import Address

KEYS = "auth: {inference_keys: [i-key], admin_keys: [a-key]}\n"
POSIX = """\
security:
  profile: "secure"
auth:
  inference_keys:
    - "{inference}"
  admin_keys:
    - "a-key"
models:
  config_dir: "{root}/kcpps"
  file_roots:
    - "{root}/models"
backend:
  mode: "{mode}"
mcp:
  enabled: true
  directory: "{root}/mcp"
{section}:
  binary_path: "{root}/Program Files/server"
  data_dir: "{root}/data"
"""
LINUX = POSIX.format(inference="i-key", root="/srv", mode="kobold", section="kobold")
WINDOWS = POSIX.format(inference="i-key", root="D:/router", mode="llama_sdcpp", section="llama")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "config.yaml"

    def read(text, environ=None, **options):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(file, environ=environ or {}, **options)

    read.folder = file.parent
    return read


def problems(findings):
    return "\n".join(f"{problem.key}: {problem.message}" for problem in findings.problems)


def test_mcp_is_off_and_the_profile_secure_by_default(read):
    config = read("").require_config()
    assert (config.mcp.enabled, config.security.profile, config.server.bind) == (
        False,
        "secure",
        ("127.0.0.1", 8080),
    )


def test_a_linux_fragment_loads_and_its_absolute_paths_stay(read):
    config = read(LINUX).require_config()
    assert (config.mcp.directory, config.backend.mode) == (Path("/srv/mcp"), "kobold")


def test_a_windows_fragment_follows_windows_rules_there_and_is_a_clear_error_elsewhere(read):
    assert read(WINDOWS, windows=True).require_config().mcp.directory.as_posix() == "D:/router/mcp"
    assert "mcp.directory: D:/router/mcp is a Windows path" in problems(read(WINDOWS, windows=False))


def test_relative_paths_start_at_the_yaml_file_and_not_the_working_directory(read):
    config = read("mcp: {directory: ./runtime/mcp}\nmodels: {config_dir: k}").require_config()
    assert (config.mcp.directory, config.models.config_dir) == (
        read.folder / "runtime/mcp",
        read.folder / "k",
    )


def test_a_full_config_of_tensors_router_loads_with_one_warning(read):
    findings = read((Path(__file__).parents[1] / "data/tensors-router.yaml").read_text())
    config = findings.require_config()
    assert (config.cluster.role, config.masters, config.limits.drain_timeout) == (
        "node",
        [("10.0.0.1", 8081)],
        5400,
    )
    assert len(findings.warnings) == 1 and "updates" in findings.warnings[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.replace("admin_keys", "Admin-Keys").replace('"secure"', "SECURE").encode(),
        lambda text: text.replace("true", "Yes").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, save):
    assert read(save(LINUX)).require_config() == read(LINUX).require_config()


def test_scalars_stay_as_typed(read):
    config = read("auth: {admin_keys: [0123, no, 1e3]}\ncluster: {node_id: 1.10}").require_config()
    assert (config.auth.admin_keys, config.cluster.node_id) == (["0123", "no", "1e3"], "1.10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mcp: {enabled: true}", "auth.admin_keys: MCP is on"),
        ("mcp: {enabled: true}\nsecurity: {profile: trusted_lan}", "auth.admin_keys: MCP is on"),
        (
            "server: {bind: '0.0.0.0:80'}\nauth: {admin_keys: [a]}",
            "auth.inference_keys: server.bind is not loopback",
        ),
        ("auth: {admin_keys: [replace-with-distinct-admin-key]}", "auth.admin_keys: holds a placeholder"),
        ("auth: {inference_keys: [' Change-Me ']}", "holds a placeholder"),
        ("auth: {inference_keys: [same], admin_keys: [same]}", "must be distinct"),
        (KEYS + "cluster: {token: a-key}", "cluster.token: repeats a value of auth.admin_keys"),
        ("auth: {admin_keys: ['']}", "not blank"),
        ("cluster: {role: master}", "cluster.token: a master needs it"),
        ("cluster: {role: node, token: t}", "cluster.master: a node needs"),
        ("mcp: {enabeld: true}", "mcp.enabeld: unknown key; did you mean enabled?"),
        ("mcp: {}\nmcp: {}", "mcp: appears again on line 2"),
        ("limits: {drain_timeout: soon}", "limits.drain_timeout: must be a duration"),
        ("llama: {extra_args: ['--port=1']}", "llama.extra_args: remove --port"),
        ("server: {allowed_cidrs: [nowhere]}", "server.allowed_cidrs[0]: must be a network"),
        ("server:\n\tbind: x", "line 2: not valid YAML"),
        ("[" * 5000, "nested too deeply"),
    ],
)
def test_a_bad_setting_names_its_key_and_remedy(read, text, message):
    assert message in problems(read(text))


def test_a_node_needs_no_client_keys_even_with_mcp_on(read):
    text = "mcp: {enabled: true}\ncluster: {role: slave, token: t}"
    assert read(text, {"HOSTLER_MASTER": "a, b:9"}).require_config().masters == [
        Address("a", 8081),
        Address("b", 9),
    ]


@pytest.mark.parametrize("prefix", ["HOSTLER_", "TENSORS_ROUTER_"])
def test_credentials_from_the_environment_replace_the_files(read, prefix):
    (secret := read.folder / "secret").write_text("from-file\r\n")
    environ = {f"{prefix}ADMIN_TOKEN_FILE": str(secret), f"{prefix}INFERENCE_TOKEN": "from-env"}
    auth = read(KEYS, environ).require_config().auth
    assert (auth.admin_keys, auth.inference_keys) == (["from-file"], ["from-env"])
    assert "keep one" in problems(read(KEYS, {**environ, f"{prefix}ADMIN_TOKEN": "both"}))


def test_the_profile_flag_beats_the_environment_which_beats_the_file(read):
    text, environ = "security: {profile: secure}", {"TENSORS_ROUTER_SECURITY_PROFILE": "trusted_lan"}
    assert read(text, environ).config.security.profile == "trusted_lan"
    assert read(text, environ, profile="secure").config.security.profile == "secure"


@pytest.mark.parametrize(
    "text",
    ["auth: {admin_keys: [{hush-hush: 1}]}", "auth:\n  hush-hush:", 'auth: "hush-hush', "a: *hush-hush"],
)
def test_no_problem_quotes_what_may_be_a_key(read, text):
    assert (found := problems(read(text))) and "hush" not in found


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["1h", "a:1", "~", "node"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)
sections = {
    name: st.dictionaries(st.sampled_from(list(field.annotation.model_fields)), values, max_size=3)
    for name, field in Config.model_fields.items()
    if not field.exclude
}


@given(st.fixed_dictionaries({}, optional=sections), st.sampled_from([yaml.safe_dump, json.dumps]))
def test_any_settings_give_a_config_or_problems_with_a_place(read, settings, dump):
    findings = read(dump(settings))
    assert findings.config is not None or findings.problems
    assert all(problem.file and problem.message for problem in findings.problems)


@given(st.integers(0, len(LINUX)), st.binary(max_size=4))
def test_a_damaged_file_never_raises(read, position, junk):
    findings = read(LINUX.encode()[:position] + junk + LINUX.encode()[position + 1 :])
    assert findings.config is not None or findings.problems


def test_an_emoji_that_json_has_escaped_is_one_character_and_half_of_one_is_a_problem(read):
    assert read(json.dumps({"models": {"aliases": {"🐎": "a"}}})).config.models.aliases == {"🐎": ["a"]}
    assert "half a character" in problems(read('models: {aliases: {"\\ud83d": null}}'))


def test_aliases_and_labels_keep_their_letter_case_and_their_digits(read):
    text = "Models:\n  From-Master: HUB\n  aliases:\n"
    text += "    GPT-4: a, B\n    gpt-4: [a]\n    3.50: a\n    a: [a, B]\n"
    config = read(text + "cluster: {labels: {Rack: 01, big: no}}").require_config()
    assert config.models.aliases == {"GPT-4": ["a", "B"], "gpt-4": ["a"], "3.50": ["a"], "a": ["a", "B"]}
    assert (config.models.from_master, config.cluster.labels) == ("hub", {"Rack": "01", "big": "no"})
    assert read("cluster: {labels: [a=b, c=d]}").config.cluster.labels == {"a": "b", "c": "d"}
    on_a_node = read("{models: {aliases: {a: b}}, cluster: {role: node, master: m, token: t}}")
    assert "does nothing on a node" in on_a_node.warnings[0]


@pytest.mark.parametrize(
    ("ranking", "role", "warning"),
    [
        ("{Embedder: ONNX}", "node", ""),
        ("{learn: yes}", "node", "mcp.enabled is off"),
        ("{embedder: Sentence_Transformers, embedding_model: x}", "node", ""),
        ("{embedder: sentence-transformers}", "node", "without ranking.embedding_model"),
        ("{publish_every: 1m}", "node", "move it to the master"),
        ("{embedder: onnx}", "master", "nodes rank"),
        ("{embedder: Cluster, embedding_model: x}", "master", ""),
        ("{embedder: none, embedding_model: x}", "node", ""),
    ],
)
def test_a_ranking_setting_that_would_do_nothing_is_named(read, ranking, role, warning):
    findings = read(f"{{ranking: {ranking}, cluster: {{role: {role}, master: m, token: t}}}}")
    assert findings.problems == [] and [warning in each for each in findings.warnings] == [True] * bool(
        warning
    )


def test_an_embedder_of_the_cluster_needs_a_model(read):
    assert [problem.key for problem in read("{ranking: {embedder: cluster}}").problems] == [
        "ranking.embedding_model"
    ]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("models: {aliases: [a]}", "models.aliases: must hold `name: ID`"),
        ("models: {aliases: {a: }}", "models.aliases: a must name a model's ID"),
        ("models: {aliases: {a: [[b]]}}", "models.aliases: a must name a model's ID"),
        ("models: {aliases: {a: b, a: c}}", "models.aliases: a appears again on line 1"),
        ("models: {aliases: {a: b, b: c}}", "models.aliases: a names the alias b"),
        ("models: {from_master: true}", "models.from_master: must be 'none', 'hub' or 'any'"),
        ("cluster: {labels: [h100]}", "cluster.labels: must be labels such as {gpu: h100}"),
    ],
)
def test_a_bad_alias_or_label_names_its_key(read, text, error):
    assert error in str(read(text).problems[0])


@pytest.mark.parametrize("text", ["timings: {heartbeat: 1}", "records_dir: /tmp", "file: other.yaml"])
def test_the_fields_that_are_no_settings_cannot_be_written(read, text):
    assert f"{text.partition(':')[0]}: unknown key" in problems(read(text))
