"""Reading `.model.yaml` files, and the settings of either format that do nothing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.config.file import read_config
from hostler_common.sizes import GB
from hostler_common.spec.document import document_of, read_document
from hostler_common.spec.model_spec import Placement
from hostler_node.check import check_models
from hostler_node.readers.folder import ModelFolder
from tests.support.gguf import write_gguf
from tests.units.test_config import values

EXTERNAL = "engine: external\nurl: http://h/v1\n"
COMMAND = "engine: command\ncommand: [sh, '{port}']\n"


@pytest.fixture
def config(tmp_path):
    write_gguf(tmp_path / "kcpps/w.gguf")
    write_gguf(tmp_path / "kcpps/e.gguf", "bert", {"pooling_type": 1})
    settings = {"backend": {"mode": "llama", "gpu_memory": "8 GiB"}, "llama": {"binary_path": "/bin/true"}}
    (tmp_path / "config.yaml").write_text(
        json.dumps({**settings, "mcp": {"enabled": True}, "auth": {"admin_keys": "k" * 20}})
    )
    return read_config(tmp_path / "config.yaml").require_config()


@pytest.fixture
def read(config):
    def read(text, filename="M.model.yaml"):
        """The model, or its error."""
        file = config.models.config_dir / filename
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        scan = ModelFolder(config).scan()
        file.unlink()
        return scan.models.get("M") or scan.error("M")

    return read


@pytest.mark.parametrize(("weights", "key"), [("w.gguf", "model_param"), ("e.gguf", "embeddingsmodel")])
def test_a_document_is_the_same_model_as_its_kcpps(read, weights, key):
    model = read(f"weights: {weights}\ncontext: 512\nparallel: 2\nmemory: 1.5GB\nttl: 10m\ntoolsets: [dev]")
    duplicate = read(json.dumps({key: weights, "contextsize": 512, "router_toolsets": ["dev"]}), "M.kcpps")
    assert (model.identity, model.capabilities) == (duplicate.identity, duplicate.capabilities)
    assert (model.backend.placement, model.backend.slots) == (Placement("auto", 1.5 * GB), 2)
    assert model.policy.ttl == 600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_document_as_people_type_it_reads_like_a_clean_one(read, encoding):
    clean = read(COMMAND + "args: [-x, '1']\nenv: {A: '0123', B: 'no'}\napi_key: k\nhealth: /up\nmemory: 1GB")
    typed = (
        "# Mine\n---\nEngine: Command\n\ncommand: sh {port}\nARGS: -x 1\nenv:\n  A: 0123\n  B: no\nAPI-Key: k"
    )
    typed += "\nhealth: up\nmemory: 1 gb\nGPUs: Auto\nttl:\n"
    assert read(typed.replace("\n", "\r\n").encode(encoding), "M.Model.YML").backend == clean.backend
    assert read(typed).backend.env == {"A": "0123", "B": "no"}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "weights: is missing"),
        ("- a", "must hold `key: value` lines"),
        ("weights: gone.gguf", "weights: cannot read"),
        ("weights: w.gguf\nWeights: e.gguf", "Weights: appears again on line 2"),
        ("weights: w.gguf\ncontextsize: 1", "contextsize: unknown key; did you mean context?"),
        ("weights: w.gguf\ncontext: 8k", "context: must be a whole number"),
        ("weights: w.gguf\nmemory: 9", "memory: must be a size with its unit"),
        ("weights: w.gguf\nmemory: 9GB\ngpus: 0.5", "memory: does nothing beside a share"),
        ("weights: w.gguf\ngpus: 2", "gpus: needs 2 GPUs and can never fit"),
        ("weights: w.gguf\nargs: [--port, 1]", "args: remove --port"),
        ("weights: w.gguf\nenv: {A: '${UNSET}'}", "env.A: the variable UNSET is not set"),
        ("weights: w.gguf\nenv: {A: ${B}}", "quote any ${NAME}"),
        ("weights: hf:a/b/c", "weights: must look like hf:ORG/REPO"),
        ("weights: hf:a/b\ngpus: 2", "gpus: needs 2 GPUs and can never fit"),
        ("engine: vllm\nweights: hf:a/b:Q4", "weights: this engine loads a folder of safetensors"),
        ("weights: w.gguf\nenv: {A: a, A: b}", "env: A appears again on line 2"),
        ("weights: w.gguf\nnodes: []", "nodes: is empty"),
        ("weights: w.gguf\nnodes: {gpu: [a, b]}", "nodes: must be labels such as {gpu: h100}"),
        ("engine: ollama", "engine: must be llama.cpp, koboldcpp, vllm, sglang, command or external"),
        ("url: http://h/v1", "url: is only for engine: external"),
        ("engine: command\ncommand: [sh]", 'command: has no "{port}"'),
        ("engine: command\ncommand: [sh, {port}]", "command[1]: must be text; put it in quotes"),
        (COMMAND + "args: ['{weights}']", "weights: is missing, and the command uses {weights}"),
        ("engine: external", "url: is missing"),
        ("engine: external\nurl: localhost:11434", "url: must be a URL"),
        ("engine: external\nurl: http://me:hunter2@h", "url: may hold no login"),
        ("engine: external\nurl: http://h/v1/chat/completions", "url: names a route"),
        (EXTERNAL + "memory: 1GB", "memory: does nothing for a server that Hostler does not start"),
        (EXTERNAL + "context: 0", "context: does nothing for a server that Hostler does not start"),
        (EXTERNAL + 'api_key: "hunter2\\nX: y"', "api_key: may hold only ASCII"),
        ("engine: vllm\nweights: /no/such", "weights: cannot read /no/such"),
        ("engine: vllm\nweights: ..", "has no .safetensors"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_remedy(read, text, error):
    found = read(text)
    assert "M.model.yaml: " in found and error in found and "hunter2" not in found


def test_replicas_are_one_model_whatever_their_addresses_keys_and_threads(read):
    first, second, other = (
        read(f"engine: external\nurl: http://{host}\napi_key: {host}\nupstream_model: {model}").identity
        for host, model in (("a", "q"), ("b", "q"), ("a", "r"))
    )
    assert first == second != other
    first, second, other = (
        read(f"{COMMAND}args: [-m, {weights}, -t, {threads}]").identity
        for weights, threads in (("w.gguf", 1), ("./w.gguf", 2), ("e.gguf", 1))
    )
    assert first == second != other


KEYS = ["engine", "weights", "context", "gpus", "memory", "ttl", "toolsets", "args", "env", "command", "url"]
KEYS += ["nodes", "replicas", "pinned"]


@given(
    st.sampled_from(["llama", "vllm", "command", "external"]), st.dictionaries(st.sampled_from(KEYS), values)
)
def test_any_values_give_a_model_or_a_problem(read, engine, settings):
    found = read(json.dumps({"engine": engine, "weights": "w.gguf", **settings}))
    assert "M.model.yaml: " in found if isinstance(found, str) else found.identity


def test_check_names_each_setting_that_does_nothing(config, provided):
    junk = {"n_gpu_layers": 9, "ctx_size": 1, "temperature": 1, "gpulayer": 1, "overridekv": "a", "_note": ""}
    saved = json.loads((provided("KCPPS", "a folder of saved .kcpps") / "export-1.122.1.kcpps").read_bytes())
    folder = config.models.config_dir
    (folder / "A.kcpps").write_text(json.dumps({**saved, "model_param": "w.gguf", **junk}))
    (folder / "B.model.yaml").write_text("weights: w.gguf\nreplicas: 2")
    (folder / "C.yaml").write_text("weights: w.gguf")
    report = check_models(config)
    assert not report.problems and sorted(line.partition("kcpps/")[2][:60] for line in report.warnings) == [
        "A.kcpps: ctx_size: is not used; did you mean contextsize?",
        "A.kcpps: gpulayer: is not used; did you mean gpulayers?",
        "A.kcpps: n_gpu_layers: is not used; did you mean gpulayers?",
        "A.kcpps: overridekv: is not used, as only KoboldCpp reads it",
        "A.kcpps: temperature: is not used; send it with each request",
        "B.model.yaml: replicas: is not used in a node's own file; re",
        "C.yaml is not read; if it is a model, name it NAME.model.yam",
    ]


def test_check_shows_each_need_beside_the_devices(config):
    models = {"big": "weights: w.gguf\nmemory: 9GB", "cmd": COMMAND + "memory: 9GB", "ext": EXTERNAL}
    for name, text in {**models, "new": COMMAND}.items():
        (config.models.config_dir / f"{name}.model.yaml").write_text(text)
    report = check_models(config)
    assert report.devices == [["all", "", "8.0 GB", "unknown"]] and report.needs == [
        ["big", "9.0 GB", "declared", "all, and spills to RAM"],
        ["cmd", "9.0 GB", "declared", "nowhere"],
        ["ext", "no GPU", "", ""],
        ["new", "1 GPU", "size unknown", "1 device"],
    ]
    [problem] = report.problems
    assert "cmd.model.yaml: memory: cmd needs 9.0 GB (declared)" in str(problem) and "8.0 GB" in str(problem)


@pytest.mark.parametrize(
    ("typed", "nodes"),
    [
        ("a, b;c", ["a", "b", "c"]),
        ("['a,b', gpu: h100]", ["a", "b", {"gpu": "h100"}]),
        ("gpu=h100, rack=01", [{"gpu": "h100", "rack": "01"}]),
        ("{gpu: h100}", {"gpu": "h100"}),
    ],
)
def test_nodes_as_people_type_them(typed, nodes):
    document = read_document(f"weights: /w\nnodes: {typed}".encode(), "")
    assert document.nodes == document_of(document.given, "").nodes == nodes
