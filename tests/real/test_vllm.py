"""What only real vLLM can show. It shares the other tests with llama-server."""

import re
import subprocess

import httpx
import psutil
import pytest

from hostler_common.spec.engine_flags import VLLM
from hostler_common.spec.flags import Meaning
from tests.support.conversations import Talk
from tests.support.engines import on_vllm
from tests.support.router import content

pytestmark = [pytest.mark.engines, pytest.mark.vllm, pytest.mark.timeout(600)]


def test_no_real_flag_is_taken_for_another(provided):
    command = [provided("VLLM", "vLLM's program"), "serve", "--help=all"]
    usage = subprocess.run(command, capture_output=True, text=True, env={"VLLM_NO_USAGE_STATS": "1"}).stdout
    real = set(re.findall(r"^  (--[\w-]+)", usage, re.MULTILINE))
    read = {spelling: VLLM.named(spelling) for spelling in real}
    assert len(real) > 200 and all(flag.name == spelling for spelling, flag in read.items())
    assert {flag.meaning for flag in read.values()} >= {
        Meaning.CONTEXT,
        Meaning.SLOTS,
        Meaning.MEMORY_FRACTION,
    }


def test_a_crash_is_summed_up_by_its_cause_and_no_gpu_means_a_bounded_cache(fleet, provided):
    models = {
        "starved.model.yaml": on_vllm(provided, "MODEL", "--kv-cache-memory-bytes", "4M", context=2048),
        "plain.model.yaml": on_vllm(provided, context=2048, gpus=0),
    }
    router = fleet.standalone(models)
    router.http.timeout = 400
    assert re.search(r"exited with code \d+: ValueError: .*KV cache is needed", router.chat("starved").text)
    assert content(router.chat("plain", max_tokens=2))


def test_keys_have_separate_caches_and_it_sleeps_behind_its_key(fleet, provided):
    """On the CPU a sleep frees nothing, so this shows only that the protocol holds."""
    router = fleet.standalone({"V.model.yaml": on_vllm(provided, context=2048, gpus=1, sleep=True), "B": {}})
    router.http.timeout = 400
    ann, bob = router.add_key("ann"), router.add_key("bob")

    def cached(key):
        reply = router.chat("V", key=key, messages=Talk("same", length=100).messages, max_tokens=1)
        return (reply.raise_for_status().json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens")

    assert [bool(cached(key)) for key in (ann, bob, ann)] == [False, False, True]
    content(router.chat("B"))
    router.row(local_id="V", state="sleeping")
    (command, *_) = [each.cmdline() for each in psutil.Process().children(True) if "--uds" in each.cmdline()]
    with httpx.Client(transport=httpx.HTTPTransport(uds=command[command.index("--uds") + 1])) as local:
        statuses = {local.post(f"http://vllm/{path}").status_code for path in ("wake_up", "collective_rpc")}
    assert statuses == {401} and content(router.chat("V", max_tokens=2))
    assert router.row(local_id="V")["loads"] == 1
