"""Reading `.kcpps` files: their rules, their flags and their identity."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.config.file import read_config
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError
from hostler_common.spec.gguf import read_header
from hostler_node.engines.gguf.options import with_options
from hostler_node.engines.gguf.renumbering import renumbered
from hostler_node.engines.llama_cpp.flags import chat_flags, embedding_flags
from hostler_node.readers.fingerprints import fingerprint
from hostler_node.readers.folder import ModelFolder
from hostler_node.readers.kcpps import KEYS, read_kcpps
from hostler_node.readers.kcpps_servers import parse_servers
from tests.support.gguf import write_gguf
from tests.units.test_config import values

FILE = Path("/models/M.kcpps")


def parse(settings, **options):
    """Reads a file whose model is /m, unless the settings name one."""
    if isinstance(settings, dict) and not {"model", "model_param", "embeddingsmodel"} & set(
        map(str.lower, settings)
    ):
        settings = {"model": "/m", **settings}
    data = settings if isinstance(settings, bytes) else json.dumps(settings).encode()
    config = Config.model_validate(
        {"file": FILE, "backend": {"mode": "llama"}}, context={"base": FILE.parent, "windows": False}
    )
    return read_kcpps(data, "M", FILE, config, **options)


def servers(*definitions, name="S"):
    return {"mcp_servers": [{"name": name, "definition": definition} for definition in definitions]}


@pytest.fixture
def scan(tmp_path):
    (tmp_path / "kcpps").mkdir()
    (tmp_path / "config.yaml").write_text("backend: {mode: llama_sdcpp}")
    for name in ("w", "copy", "other"):
        (tmp_path / f"kcpps/{name}.gguf").write_text("other" if name == "other" else "weights")

    def scan(settings):
        (tmp_path / "kcpps/M.kcpps").write_text(json.dumps({"model_param": "w.gguf", **settings}))
        return ModelFolder(read_config(tmp_path / "config.yaml").require_config()).scan()

    return scan


@pytest.mark.parametrize(
    "begin_saving", [lambda file: file.write_text(""), Path.unlink], ids=["empty", "gone"]
)
def test_a_scan_in_the_middle_of_a_save_keeps_the_backend(scan, tmp_path, begin_saving):
    scan({})
    file, config = tmp_path / "kcpps/M.kcpps", read_config(tmp_path / "config.yaml").require_config()
    folder = ModelFolder(
        config, sleep=lambda _: file.write_text('{"model_param": "w.gguf", "router_ttl": 5}')
    )
    before = folder.scan().models["M"]
    begin_saving(file)
    after = folder.scan().models["M"]
    assert after.backend is before.backend and after.policy.ttl == 5


RULES = {
    "a real mcpfile is rejected": ({"mcpfile": "servers.json"}, "mcpfile: is not supported"),
    "a wrong shape is shown the right ones": (
        {"mcp_servers": {"command": "x"}},
        'must be {"NAME": {"command"',
    ),
    "so is a flat entry": ({"mcpServers": [{"name": "S", "command": "x"}]}, '"definition": {...}'),
    "mcp_enabled is a boolean": ({"mcp_enabled": "true"}, "mcp_enabled: must be true or false"),
    "a server needs a name": ({"mcp_servers": [{"definition": {"command": "x"}}]}, "name: is missing"),
    "a name is not blank": (servers({"command": "x"}, name=" "), "name is blank"),
    "names are unique": (servers({"command": "x"}, {"command": "y"}), "two servers are named S"),
    "a server needs a definition": ({"mcp_servers": [{"name": "S"}]}, "definition: is missing"),
    "a definition has a command or a url": (servers({}), "exactly one of command and url"),
    "a definition does not have both": (servers({"command": "x", "url": "http://h"}), "exactly one"),
    "args are strings": (servers({"command": "x", "args": [1]}), r"args\[0\]: must be text"),
    "args is an array": (servers({"command": "x", "args": "a b"}), "args: must be a list"),
    "env values are strings": (servers({"command": "x", "env": {"A": 1}}), "env.A: must be text"),
    "header values are strings": (
        servers({"url": "http://h", "headers": {"A": 1}}),
        "headers.A: must be text",
    ),
    "a url is http or https": (servers({"url": "ftp://h"}), "url must start with"),
    "a url has no fragment": (servers({"url": "http://h/#f"}), "no #fragment"),
    "a key appears once": (b'{"mcp_servers": [{"name": "a", "name": "b"}]}', "name: appears twice"),
    "nothing follows the object": (b"{} {}", "line 1, column 4: not valid JSON"),
    "our own keys are spelled right": ({"router_gpu": 1}, "did you mean router_gpus"),
    "a windows path needs windows": (
        {"model_param": "D:/m.gguf"},
        "model_param: D:/m.gguf is a Windows path",
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_rule(rule):
    settings, message = RULES[rule]
    with pytest.raises(ConfigError, match=message) as caught:
        parse(settings, windows=False)
    assert str(caught.value).startswith(str(FILE))


@pytest.mark.parametrize("unset", [None, ""])
def test_an_empty_mcpfile_is_fine(unset):
    assert (
        parse({"mcpfile": unset, "model": ["m.gguf"], "model_param": unset}).weights.model == "/models/m.gguf"
    )


def test_server_names_are_case_sensitive():
    both = [*servers({"command": "x"}, name="s")["mcp_servers"], *servers({"command": "x"})["mcp_servers"]]
    assert list(parse_servers(parse({"mcp_servers": both}).tools.servers).usable) == ["s", "S"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(encoding):
    typed = '\r\n{"Model_Param": "m.gguf",\r\n "ContextSize": "512", "Backend-Mode": "Kobold"}\r\n\r\n'
    clean = parse({"model_param": "m.gguf", "contextsize": 512, "backend_mode": "kobold"})
    assert replace(parse(typed.encode(encoding)), options=None) == replace(clean, options=None)


def test_llama_cannot_host_url_servers_and_the_error_has_the_remedy(scan):
    model = {"mcp_enabled": True, **servers({"url": "https://h/mcp"})}
    assert 'set "router_mcp_host": "node"' in scan(model).error("M")
    assert (
        scan({**model, "router_mcp_host": "node"}).models and scan({**model, "backend_mode": "kobold"}).models
    )


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"contextsize": 4096, "threads": -1, "blasthreads": 3}, "--ctx-size 4096 --threads-batch 3"),
        ({"gpulayers": 0}, "--n-gpu-layers 0"),
        ({"noblas": True, "gpulayers": 9}, "--device none --n-gpu-layers 0"),
        ({"blasbatchsize": 256, "ubatchsize": -1}, "--batch-size 256"),
        ({"tensor_split": [3.0, 1.5], "maingpu": 0}, "--tensor-split 3,1.5 --main-gpu 0"),
        ({"usecublas": ["lowvram", "rowsplit"], "splitmode": "layer"}, "--split-mode row --no-kv-offload"),
        ({"flashattention": False, "noflashattention": False}, "--flash-attn on"),
        ({"flashattention": False}, "--flash-attn off"),
        ({"quantkv": 1}, "--cache-type-k q8_0 --cache-type-v q8_0"),
        ({"usemmap": True, "usemlock": True}, "--load-mode mmap+mlock"),
        (
            {"mmproj": "/p", "mmprojcpu": True, "visionmaxtokens": 9},
            "--mmproj /p --no-mmproj-offload --image-max-tokens 9",
        ),
        ({"draftmodel": "", "draftamount": 8, "draftgpulayers": 999}, ""),
        (
            {"draftmodel": "/d", "draftamount": 8, "draftgpulayers": 9},
            "--model-draft /d --spec-draft-n-max 8 --n-gpu-layers-draft 9",
        ),
        ({"moecpu": 2, "overridetensors": "a=CPU"}, "--n-cpu-moe 2 --override-tensor a=CPU"),
        ({"lora": ["/l"], "jinjatemplate": "/t"}, "--lora /l --chat-template-file /t"),
        ({"useswa": False, "parallelrequests": 2, "agent": True}, "--parallel 2 --swa-full"),
    ],
)
def test_keys_become_llama_flags(settings, flags):
    assert chat_flags(parse({"model": "/m", **settings}), "--load-mode") == ["--model", "/m", *flags.split()]


def test_an_older_build_gets_its_own_memory_flags():
    settings = parse({"model": "/m", "usemmap": False, "usemlock": True})
    assert chat_flags(settings, "--no-mmap --mlock")[2:] == ["--no-mmap", "--mlock"]


def test_a_chat_model_used_for_embeddings_is_given_a_pooling():
    flags = embedding_flags(parse({"embeddingsmodel": "/e"}), None)
    assert flags == ["--model", "/e", "--embeddings", "--pooling", "mean"]


@pytest.mark.parametrize(("trained", "tokens"), [(512, "512"), (32768, "8192")])
def test_an_embedders_batch_holds_its_whole_context(tmp_path, trained, tokens):
    header = read_header(
        write_gguf(tmp_path / "e.gguf", "bert", {"pooling_type": 4, "context_length": trained})
    )
    flags = embedding_flags(parse({"embeddingsmodel": "/e"}), header)
    assert flags[2:] == ["--reranking", "--ctx-size", tokens, "--batch-size", tokens, "--ubatch-size", tokens]


def test_device_indexes_are_made_to_agree_with_the_devices_shown():
    settings = parse(
        {"usevulkan": [2, 3], "tensor_split": [0, 0, 2, 1], "device": "Vulkan2,Vulkan3", "maingpu": 2}
    )
    assert renumbered(settings, [2, 3]) == {
        "usevulkan": [0, 1],
        "tensor_split": [2, 1],
        "device": "Vulkan0,Vulkan1",
        "maingpu": 0,
    }


TOOLS = servers({"command": "/usr/bin/node", "env": {"A": "1"}})


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"model_param": "copy.gguf", "threads": 3, "gpulayers": 1, "port": 2, "usecuda": ["1"]}, None),
        ({"mcp_enabled": True, "router_gpus": 0.5, "router_ttl": 5, "router_pinned": True}, None),
        (servers({"command": "/opt/bin/node", "env": {"A": "1"}}), None),
        ({"model_param": "other.gguf"}, "weights"),
        ({"model_param": "https://h/w.gguf"}, "weights"),
        ({"mmproj": "other.gguf"}, "weights"),
        ({"lora": "other.gguf"}, "weights"),
        ({"backend_mode": "kobold"}, "backend_mode"),
        ({"contextsize": 1}, "contextsize"),
        ({"jinjatemplate": "other.gguf"}, "chat_template"),
        ({"jinja_kwargs": '{"a": 1}'}, "jinja_kwargs"),
        ({"router_mcp_host": "node"}, "router_mcp_host"),
        (servers({"command": "/usr/bin/node", "env": {"A": "2"}}), "mcp_servers"),
        (servers({"command": "/usr/bin/deno", "env": {"A": "1"}}), "mcp_servers"),
    ],
)
def test_what_counts_in_a_models_identity(scan, change, part):
    before, after = (scan(settings).models["M"] for settings in (TOOLS, TOOLS | change))
    assert [
        name for name in before.identity_parts if before.identity_parts[name] != after.identity_parts[name]
    ] == [part] * bool(part)
    assert (before.identity == after.identity) == (part is None)
    named = [
        scan({**settings, "router_identity": "one"}).models["M"].identity
        for settings in (TOOLS, TOOLS | change)
    ]
    assert named[0] == named[1]


def test_identities_never_change_between_releases_because_stores_hold_them(scan):
    assert scan(TOOLS).models["M"].identity == "04d70cf5a60793bc7b25cdce00fd5172"


def test_a_terabyte_is_fingerprinted_by_its_size_its_header_and_spread_blocks(tmp_path):
    file, fingerprints = tmp_path / "huge.gguf", set()
    with file.open("wb", buffering=0) as sparse:
        for change in (0, 2**40 - 1, 2**20, 2**40):
            os.truncate(file, 2**40)
            sparse.seek(change)
            sparse.write(b"x")
            fingerprints.add(fingerprint(file))
    file.unlink()
    assert len(fingerprints) == 4


@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=3))
def test_any_values_give_flags_or_a_problem_that_names_its_key(settings):
    try:
        parsed = parse(settings)
    except ConfigError as error:
        assert all(problem.key for problem in error.problems)
    else:
        assert not parsed.engine or chat_flags(with_options(parsed, **renumbered(parsed, [0, 1])), "")[
            0
        ].startswith("--model")


@given(st.data())
def test_a_file_cut_short_is_never_taken_for_whole(data):
    whole = json.dumps({"model_param": "é.gguf", **TOOLS}, ensure_ascii=False).encode()
    with pytest.raises(ConfigError):
        parse(whole[: data.draw(st.integers(0, len(whole) - 1))])
