"""The first request of each real agent, recorded as it is sent, on real llama-server and real vLLM."""

import json
import re

import pytest

from hostler_common.config.timings import Timings
from tests.support.agents import COMMANDS
from tests.support.engines import on_llama, on_vllm
from tests.support.fleet import Fleet, toolset
from tests.support.processes import Forked
from tests.support.recorder import Recorder

pytestmark = [pytest.mark.agents, pytest.mark.timeout(600)]

END_OF_TURN = "2"  # the ID of SmolLM2's token
STRICT = """
{%- for message in messages %}{%- if message.role in ('system', 'developer') and not loop.first %}
{{- raise_exception('System message must be at the beginning.') }}{%- endif %}{%- endfor %}
"""


@pytest.fixture(scope="module")
def first_requests(shared_fleet, run):
    """With no model known, the settings give no context, and so each agent asks for its own default."""
    master, _ = shared_fleet.cluster({"dev.mcp.json": toolset(shared_fleet.server())})
    settings = master.admin("keys", name="ann", allow=["inference", "tools"]).json()["settings"]
    requests = {}
    for agent in COMMANDS:
        with Recorder() as recorder:
            to_recorder = re.escape(master.url) + "(?!/router)"
            run(
                agent, [step | {"text": re.sub(to_recorder, recorder.url, step["text"])} for step in settings]
            )
        # OpenCode asks for a title beside it.
        requests[agent] = next(
            each for each in recorder.requests if agent != "OpenCode" or b'"tools"' in each[1]
        )
    return requests


@pytest.fixture(scope="module", params=["OLD_LLAMA_SERVER", "LLAMA_SERVER", "VLLM"])
def master(request, provided, tmp_path_factory):
    """The model's context is less than the 32,000 tokens that Claude Code and OpenCode ask for."""
    with Fleet(tmp_path_factory.mktemp("fleet"), Forked, Timings()) as fleet:
        template = fleet.home / "strict.jinja"
        template.write_text(STRICT.strip() + provided("TEMPLATE", "a chat template with tools").read_text())
        if request.param == "VLLM":
            flags = [
                "--chat-template",
                str(template),
                "--enable-auto-tool-choice",
                "--tool-call-parser",
                "hermes",
            ]
            model, settings = on_vllm(provided, "SHALLOW_MODEL", *flags), {}
        else:
            model = on_llama(provided, "SHALLOW_MODEL", "--chat-template-file", str(template))
            settings = {"llama": {"binary_path": str(provided(request.param, "a llama-server"))}}
        master, _ = fleet.cluster({"MODEL.model.yaml": model}, **settings)
        master.http.timeout = 500
        yield master


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agents_first_request_is_answered(master, first_requests, agent):
    path, body = first_requests[agent]
    asked = json.loads(body) | {"logit_bias": {END_OF_TURN: 100}}  # The model would write on for minutes.
    reply = master.post(path, asked)
    record = master.record_of(reply)
    assert (record["status"], record["error"]) == (200, None), reply.text
    assert record["prompt_tokens"] > len(body) / 7 and not record["tokens_estimated"]
    if agent == "Claude Code":
        counted = master.post("/v1/messages/count_tokens", json.loads(body)).json()["input_tokens"]
        assert counted == record["prompt_tokens"]


def test_the_tools_in_codexs_namespaces_reach_the_model(master, first_requests):
    asked = json.loads(first_requests["Codex"][1])
    fewer = [tool for tool in asked["tools"] if tool.get("name") != "mcp__hostler"]
    with_them, without = (
        master.post("/v1/responses/input_tokens", asked | {"tools": tools}).json()["input_tokens"]
        for tools in (asked["tools"], fewer)
    )
    assert with_them > without + 200


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_fills_in_the_middle(master, stream):
    """A prompt's length shows that the suffix is in it."""
    lengths = []
    for suffix in ("):", "):" + " word" * 50):
        for path, body in (
            ("/infill", {"input_prefix": "def f(", "input_suffix": suffix, "n_predict": 3}),
            ("/v1/completions", {"prompt": "def f(", "suffix": suffix, "max_tokens": 3}),
            ("/api/generate", {"prompt": "def f(", "suffix": suffix, "options": {"num_predict": 3}}),
        ):
            reply = master.post(path, {"model": "MODEL", "stream": stream, **body})
            record = master.record_of(reply)
            assert (record["status"], record["tokens_estimated"]) == (200, False), reply.text
            lengths.append(record["prompt_tokens"])
    assert lengths == [lengths[0]] * 3 + [lengths[0] + 50] * 3
