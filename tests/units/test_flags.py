"""A pasted command line is read into the model's spec, or reported with the key to use."""

import pytest

from hostler_common.errors import ConfigError
from hostler_common.spec.document import document_of, read_document
from hostler_node.engines.gguf.renumbering import renumbered
from tests.units.test_kcpps import FILE, parse


def spec_of(args="", engine="llama.cpp", **settings):
    weights = {} if "command" in settings else {"weights": "/w.gguf", "args": args}
    document = {key: value for key, value in {"engine": engine, **weights, **settings}.items() if value}
    return document_of(document, "").to_spec("M", FILE)


def error_of(*arguments, **settings):
    with pytest.raises(ConfigError) as caught:
        spec_of(*arguments, **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("llama.cpp", {"args": "-c 16384 -np 8"}),
        ("llama.cpp", {"args": ["--ctx_size=16384", "--parallel 8"]}),
        ("llama.cpp", {"env": {"LLAMA_ARG_CTX_SIZE": "16384", "LLAMA_ARG_N_PARALLEL": "8"}}),
        ("koboldcpp", {"args": "--contextsize 16384 --parallelrequests=8"}),
        ("vllm", {"args": "--max-model-len 1 --max_model_len=16K --max-num-seq 8"}),
        ("sglang", {"args": "--context-len 16384 --max-running-requests 8"}),
    ],
)
def test_context_and_slots_in_each_spelling(engine, settings):
    spec = spec_of(engine=engine, **settings)
    assert (spec.context, spec.slots, spec.args, spec.origin.warnings) == (16384, 8, (), [])


@pytest.mark.parametrize(
    ("engine", "args", "devices", "share"),
    [
        ("vllm", "--gpu-memory-utilization 0.95", 0, 0.95),
        ("vllm", "-tp 2 --pipeline_parallel_size=2 --gpu-mem=.5", 4, 0.5),
        ("vllm", "--tensor-parallel-size 4 --nnodes 2", 2, 0),
        ("sglang", "--tp 2 --dp 2 --mem-fraction-static 0.44", 4, 0.5),
        ("sglang", "--tp 8 --dp 8 --enable-dp-attention", 8, 0),
        ("llama.cpp", "-sm none -mg 1", 1, 0),
    ],
)
def test_devices_and_memory(engine, args, devices, share):
    placement = spec_of(args, engine).placement
    assert (placement.devices, placement.share) == (devices, share)


@pytest.mark.parametrize("flag", ["-md", "--model-draft", "--spec-draft-model", "--spec_draft_model"])
def test_files_are_read_into_the_weights_and_other_flags_are_kept(flag):
    spec = spec_of(f"-t 2 {flag} d.gguf -mm /p.gguf --chat-template-file /t.jinja --temp=0.2")
    files = spec.weights.draft, spec.weights.projector, spec.weights.chat_template
    assert files == (str(FILE.parent / "d.gguf"), "/p.gguf", "/t.jinja")
    assert spec.args == ("-t", "2", "--temp", "0.2")


@pytest.mark.parametrize(
    ("engine", "args", "weights"),
    [
        ("llama.cpp", "./build/bin/llama-server -m $HOME/w.gguf", "~/w.gguf"),
        ("llama.cpp", "-hf a/b:Q8_0", "hf:a/b:Q8_0"),
        ("llama.cpp", "--hf-repo a/b -hff m.gguf", "hf:a/b/m.gguf"),
        ("vllm", "vllm serve a/b", "a/b"),
        ("vllm", "python3 -m vllm.entrypoints.openai.api_server --model a/b", "a/b"),
        ("sglang", "python -m sglang.launch_server --model-path a/b", "a/b"),
    ],
)
def test_a_whole_line_names_the_weights(engine, args, weights):
    spec = spec_of(args, engine, weights=None)
    assert (spec.weights.model, spec.args) == (weights, ())


@pytest.mark.parametrize(
    ("engine", "args", "remedy"),
    [
        ("vllm", "--served-model-name X Y", "models.aliases"),
        ("llama.cpp", "-a X", "models.aliases"),
        ("vllm", "--api-key hunter2", "hostler key add"),
        ("koboldcpp", "--password hunter2", "hostler key add"),
        ("llama.cpp", "--ssl-key-file k.pem", "server.tls"),
        ("vllm", "--uds /tmp/s", "server.bind"),
        ("sglang", "--base-gpu-id 1", "backend.gpus"),
    ],
)
def test_what_hostler_decides_is_left_out_and_reported_with_its_key(engine, args, remedy):
    spec = spec_of(args, engine)
    (warning,) = spec.origin.warnings
    assert spec.args == () and remedy in warning.message and "hunter2" not in str(warning)


def test_of_a_key_and_a_flag_the_loser_is_named_as_its_file_spells_it():
    spec = parse({"contextsize": 4096, "router_extra_args": ["-c", "8192"]})
    assert spec.context == 8192 and "contextsize: is not used, as --ctx-size" in str(spec.origin.warnings[0])
    spec = spec_of(context=4096, env={"LLAMA_ARG_CTX_SIZE": "8192"})
    assert spec.context == 4096 and "env: --ctx-size is not used, as context" in str(spec.origin.warnings[0])
    spec = spec_of("--gpu-memory-utilization 0.5", "vllm", memory="9GB")
    assert not spec.placement.is_by_memory and spec.origin.warnings[0].key == "memory"


@pytest.mark.parametrize(
    ("args", "settings", "error"),
    [
        ("-m /other.gguf", {}, "weights names another file"),
        ("-c lots", {}, "--ctx-size must be followed by a whole number"),
        ("--gpu-memory-utilization 95", {"engine": "vllm"}, "from 0 to 1"),
        ("-hfd a/b", {}, "loads what Hostler cannot see"),
        ("", {"env": {"LLAMA_ARG_API_PREFIX": "/x"}}, "env: --api-prefix must be removed"),
        ("-c 512 > log 2>&1 &", {}, "has >, but no shell runs it"),
        ("-md $DRAFT", {}, "has $DRAFT, but no shell"),
        ("-t 2 # threads -c 512", {}, "would hide the flags after it"),
    ],
)
def test_what_cannot_work_is_an_error(args, settings, error):
    assert error in error_of(args, **settings)


@pytest.mark.parametrize("style", ["|", ">", ""])
@pytest.mark.parametrize("ending", [" \\\n", "\\\n", " \\ \r\n"])
def test_a_backslash_continues_a_line_in_each_style_of_yaml(style, ending):
    lines = ending.join(["  -t 2", "  --tags 'a \\ b'", "  --temp 0\n"])
    assert read_document(f"weights: w\nargs: {style}\n{lines}".encode(), "m").args == [
        *("-t", "2", "--tags", "a \\ b", "--temp", "0")
    ]


def test_a_comment_in_a_block_is_skipped():
    text = b"weights: w\nargs: |\n  -t 2  # threads\n  # -ngl 0\n  --tags '#1'"
    assert read_document(text, "m").args == ["-t", "2", "--tags", "#1"]


@pytest.mark.parametrize(
    ("command", "env", "is_open"),
    [
        ("serve --port {port} --host 0.0.0.0", {}, True),
        ("serve --port {port} --host=::", {}, True),
        ("sh -c 'serve --port {port} --host 10.1.2.3'", {}, True),
        ("llama-server --port {port}", {"LLAMA_ARG_HOST": "0.0.0.0"}, True),
        ("vllm serve a/b --port {port}", {}, True),
        ("docker run -p {port}:8000 image", {}, True),
        ("docker run -p 127.0.0.1:{port}:8000 vllm/vllm-openai --host 0.0.0.0", {}, False),
        ("vllm serve a/b --port {port} --host localhost", {}, False),
        ("llama-server --port {port}", {}, False),
        ("serve --port {port} --host 0.0.0.0", {"API_KEY": "{key}"}, False),
    ],
)
def test_a_command_without_a_key_may_not_listen_beyond_loopback(command, env, is_open):
    if is_open:
        assert "opens it to the network" in error_of(engine="command", command=command, env=env)
    else:
        assert spec_of(engine="command", command=command, env=env).args[-1] == command.split()[-1]


def test_a_command_is_read_by_its_programs_flags_and_stays_as_it_is():
    command = "vllm serve a/b --host ::1 --port {port} -tp 2 --max-model-len 4096 --max-num-seqs {parallel}"
    spec = spec_of(engine="command", command=command)
    assert (spec.context, spec.slots, spec.placement.devices, spec.placement.share) == (4096, 0, 2, 0.92)
    assert spec.args == tuple(command.split())
    assert spec_of(engine="command", command="python -c 512 {port}").context == 0


@pytest.mark.parametrize(
    ("args", "devices", "wanted"),
    [
        ("-sm none -mg 1", [1], "-sm none -mg 0"),
        ("--device CUDA0,CUDA1 -ts 1,1", [0], "--device CUDA0"),
        ("-dev Vulkan1 -devd Vulkan0,Vulkan1", [3], "-dev Vulkan0 -devd Vulkan0"),
        ("-dev CUDA2,CUDA3 -ts 0,0,3,1 -mg 1", [2, 3], "-dev CUDA0,CUDA1 -ts 3,1 -mg 1"),
        ("-dev CUDA0 -ngl 99 -t 2", [], "-t 2"),
    ],
)
def test_device_flags_follow_the_devices_that_the_model_is_given(args, devices, wanted):
    assert renumbered(parse({"router_extra_args": args.split()}), devices)["args"] == wanted.split()
