"""Stock clients, through a master and a node, to a real llama-server and a real model."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from examples.tool_loop import answer
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_node.engines.answers import of_known_engine
from mcp_tool_router import load_examples
from tests.support.engines import worked_example
from tests.support.fleet import toolset
from tests.support.processes import hostler, suspend, until
from tests.support.router import KEYS, content

pytestmark = pytest.mark.engines

DESK = {
    "name": "desk",
    "definition": {"command": sys.executable, "args": ["-m", "hostler_cli.demo_tools", "desk"]},
}
SMALL = {"contextsize": 2048, "threads": 1, "parallelrequests": 1}


@pytest.fixture
def weights(provided):
    return str(provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file"))


@pytest.fixture
def new_build(provided):
    return {"binary_path": str(provided("LLAMA_SERVER", "a llama-server that has --mcp-servers-config"))}


@pytest.fixture
def old_build(provided):
    return {"binary_path": str(provided("OLD_LLAMA_SERVER", "a llama-server without --mcp-servers-config"))}


@pytest.mark.timeout(240)
async def test_the_model_uses_a_tool_that_the_server_hosts_itself(
    fleet, provided, weights, new_build, capsys
):
    name = "S_add"
    template = str(provided("TEMPLATE", "a chat template that gives SmolLM2 tools"))
    model = fleet.with_tools(
        {**DESK, "name": "S"}, host="llama", model_param=weights, jinjatemplate=template, **SMALL
    )
    master, _ = fleet.cluster({"Smol": model}, llama=new_build, limits={"tool_start_timeout": 60})
    messages = [*worked_example(name, 1, 2), *worked_example(name, 5, 9), worked_example(name, 17, 25)[0]]
    assert "42" in await answer(master.url, KEYS["admin"], KEYS["inference"], "Smol", messages)
    assert (messages[-1]["role"], messages[-1]["content"]) == ("tool", "42")
    assert "of 9 tools" in capsys.readouterr().out


def test_each_of_several_slots_may_use_the_whole_context(fleet, weights, old_build):
    model = {"model_param": weights, **SMALL, "contextsize": 1024, "parallelrequests": 4}
    router = fleet.standalone({"Smol": model}, llama=old_build)
    assert router.post(
        "/v1/completions", {"model": "Smol", "prompt": "word " * 300, "max_tokens": 1}
    ).is_success


@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_a_real_server_is_blamed_for_a_freeze_and_not_for_a_sound_or_a_long_prompt(
    fleet, weights, build, request
):
    model = {"model_param": weights, **SMALL}
    router = fleet.standalone(
        {"Smol": model}, llama=request.getfixturevalue(build), limits={"probe_timeout": 2}
    )
    sound = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]}]
    assert [router.chat("Smol", messages=sound).status_code for _ in range(3)] == [400] * 3
    assert router.chat("Smol", messages=[{"role": "user", "content": "word " * 600}], max_tokens=1).is_success
    assert not router.rows(resting=True) and "stopped answering" not in router.log
    server = psutil.Process(router.process.pid).children(recursive=True)[-1]
    suspend(server.pid)
    assert "llama-server has stopped answering" in router.chat("Smol").text
    server.send_signal(signal.SIGCONT)
    until(lambda: router.rows(state="ready", loads=1))
    assert router.chat("Smol", max_tokens=1).is_success


def test_a_real_embedding_model_answers_through_the_master(fleet, provided, old_build):
    embedder = str(provided("EMBEDDING_MODEL", "all-MiniLM-L6-v2 as a GGUF file"))
    master, _ = fleet.cluster(
        {"Mini": {"model_param": None, "embeddingsmodel": embedder, "threads": 1}}, llama=old_build
    )
    client = openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"])
    horse, pony, invoice = (
        row.embedding
        for row in client.embeddings.create(model="Mini", input=["horse", "pony", "invoice"]).data
    )
    near, far = (sum(a * b for a, b in zip(horse, other, strict=True)) for other in (pony, invoice))
    assert len(horse) == 384 and near > far + 0.2


def test_real_start_up_failures_give_their_cause(fleet, weights, old_build):
    models = {
        "tools": fleet.with_tools(host="llama", model_param=weights),
        "flag": {"model_param": weights, "router_extra_args": ["--no-such-flag"]},
        "corrupt": {},
    }
    router = fleet.standalone(models, llama=old_build)
    assert "too old for --mcp-servers-config" in router.chat("tools").text
    assert "invalid argument: --no-such-flag" in router.chat("flag").text
    assert "exited with code 1" in router.chat("corrupt").text


@pytest.mark.timeout(240)
@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_files_that_users_saved_start_both_builds(fleet, provided, weights, build, request):
    files = sorted(provided("KCPPS", "a folder of .kcpps files saved by KoboldCpp").glob("*.kcpp?"))
    ours = {"model_param": weights, "model": [], "mmproj": None, "draftmodel": None, "embeddingsmodel": None}
    models = {file.stem: json.loads(file.read_bytes()) | ours for file in files}
    # Their thread counts would take minutes on a small machine.
    threads = {"extra_args": ["--threads", "1", "--threads-batch", "1"]}
    router = fleet.standalone(models, llama=request.getfixturevalue(build) | threads)
    assert models and all(content(router.chat(name, max_tokens=2, temperature=0)) for name in models)


def test_the_demo_serves_chat_when_given_a_model(weights, old_build):
    result = hostler("demo", "--once", "--model", weights, "--llama-server", old_build["binary_path"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.split('hostler do?"\n')[1].splitlines()[0].strip("- ")


@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_a_draft_model_is_used(fleet, weights, build, request):
    model = {"model_param": weights, "draftmodel": weights, **SMALL}
    router = fleet.standalone({"Smol": model}, llama=request.getfixturevalue(build))
    body = {"model": "Smol", "prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 16, "temperature": 0}
    assert router.post("/v1/completions", body).json()["timings"]["draft_n_accepted"] > 0


def test_a_template_that_was_edited_past_the_first_mib_makes_another_model(fleet, weights, old_build):
    data = Path(weights).read_bytes()
    assert data.index(b"named SmolLM") > 1024 * 1024
    (edited := fleet.home / "edited.gguf").write_bytes(data.replace(b"named SmolLM", b"named Dobbin"))
    (copy := fleet.home / "copy.gguf").write_bytes(data)
    master = fleet.master()
    for name, file in (("a", weights), ("b", edited), ("c", copy)):
        fleet.node(name, {"Smol": {"model_param": str(file), **SMALL}}, llama=old_build)
    until(lambda: master.ids() == {"a/Smol": "Smol", "b/Smol": "Smol-2", "c/Smol": "Smol"})
    question = {"messages": [{"role": "user", "content": "What is your name?"}], "temperature": 0}
    first, second = (content(master.chat(model, max_tokens=12, **question)) for model in ("Smol", "Smol-2"))
    assert first != second and master.row(node_id="b")["differs"] == {"Smol": ["file_contents"]}


@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_every_spelling_of_a_flag_that_is_read_has_one_meaning(build, request):
    program = request.getfixturevalue(build)["binary_path"]
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    lines = re.findall(r"^((?:--?[\w.-]+, +)*--?[\w.-]+)", usage, re.MULTILINE)
    assert len(lines) > 150
    for line in lines:
        flags = [LLAMA_CPP.named(spelling) for spelling in line.replace(",", " ").split()]
        assert len({flag.meaning for flag in flags}) == 1, line
        if not re.search("--(help|escape|hf-repo-v|hf-file-v|model-vocoder)", line):  # None bears on text.
            assert len({bool(of_known_engine([flag])) for flag in flags}) == 1, line


@pytest.mark.parametrize("pattern", ["[a-z]+", "^a", r"^\p{L}+$"])
def test_no_pattern_in_a_tool_makes_the_older_build_refuse_a_chat(
    fleet, provided, weights, old_build, pattern
):
    schema = {"type": "object", "properties": {"word": {"type": "string", "pattern": pattern}}}
    server = fleet.server(tools=[{"name": "spell", "description": "Spells", "inputSchema": schema}])
    template = str(provided("TEMPLATE", "a chat template that gives SmolLM2 tools"))
    model = fleet.with_tools(server, model_param=weights, jinjatemplate=template, **SMALL)
    router = fleet.standalone({"M": model}, llama=old_build)
    (selected,) = router.admin("tools/select", model="M", query="spell", format="openai").json()["tools"]
    assert selected["function"]["parameters"]["properties"]["word"].keys() == {"type", "description"}
    exact = {"type": "function", "function": {"name": "spell", "parameters": schema}}
    for tool in (selected, exact):
        assert router.chat("M", tools=[tool], max_tokens=1).status_code == 200


@pytest.mark.timeout(300)
def test_real_models_write_the_examples_and_embed_for_another_nodes_tools(
    fleet, provided, new_build, weights
):
    catalog = json.loads((Path(__file__).parents[2] / "examples/tools.json").read_text())
    catalog.append({"name": "long", "description": "This is far longer than the embedder's context. " * 200})
    embedder = str(provided("EMBEDDING_MODEL", "all-MiniLM-L6-v2 as a GGUF file"))
    master = fleet.master(
        ranking={"examples_model": "Smol", "embedder": "cluster", "embedding_model": "Mini"}
    )
    models = {
        "Smol": {"model_param": weights, **SMALL, "router_gpus": 0},
        "Mini": {"model_param": None, "embeddingsmodel": embedder, "threads": 1, "router_gpus": 0},
    }
    fleet.node("gpu", models, llama=new_build | {"extra_args": ["--seed", "1"]})
    fleet.node("tools", {"shop.mcp.json": toolset(fleet.server(tools=catalog))})
    master.tools("shop")
    until(lambda: [row for row in master.listed("examples") if not row["waiting"]], 250)
    rows = master.listed("examples/shop")
    assert sum(row["state"] == "written" for row in rows) > len(catalog) / 2
    assert master.used("(examples)")[2] > 10 * len(catalog)

    # The long description has been cut to fit, or no tool would be ranked by meaning.
    until(lambda: "track_shipment" in master.search("shop", "Has the postman brought my package?")[:3])
    until(lambda: "get_sales_data" in master.search("shop", "revenues earnings turnover")[:3])
    assert master.used("(ranking)")[1]
    assert master.command("examples", "shop", "ping", "--set", "Is the zeppelin moored?")[0] == 0
    until(lambda: master.search("shop", "Is the airship moored?")[:1] == ["ping"])
    until(lambda: not master.nodes(node_id="tools")[0]["ranking_error"])

    (file := fleet.home / "tools.json").write_text(json.dumps(catalog[:3]))
    command = [sys.executable, "-m", "mcp_tool_router", "examples", "--tools", file, "--model", "Smol"]
    command += ["--url", f"{master.url}/v1", "--out", fleet.home / "examples.jsonl"]
    assert subprocess.run(command, env={"MCP_TOOL_ROUTER_API_KEY": KEYS["inference"]}).returncode in (0, 1)
    assert load_examples(fleet.home / "examples.jsonl")
