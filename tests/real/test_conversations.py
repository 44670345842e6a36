"""Both builds of real llama-server keep conversations for their owners, across slots and swaps."""

import pytest

from tests.support.conversations import Talk, words
from tests.support.engines import on_llama
from tests.support.router import bearer

pytestmark = [pytest.mark.engines, pytest.mark.timeout(300)]

NEW_TOKENS = 80  # A later turn has about 60.


@pytest.fixture(params=["LLAMA_SERVER", "OLD_LLAMA_SERVER"])
def router(fleet, provided, request):
    model = on_llama(provided, context=4096, parallel=2, gpus=1)
    llama = {"binary_path": str(provided(request.param, "a llama-server"))}
    return fleet.standalone({"A.model.yaml": model, "B.model.yaml": model}, llama=llama)


def turn(router, talk):
    reply = router.chat("A", key=talk.key, messages=talk.messages, max_tokens=2, temperature=0)
    talk.go_on()
    return reply.raise_for_status().json()["timings"]


def test_three_conversations_on_two_slots_read_only_what_is_new_after_a_swap(router):
    talks = [Talk(name, system=words("system", 100), length=50) for name in "abc"]
    assert [turn(router, talk)["cache_n"] > 200 for talk in talks] == [False, True, True]
    for _ in range(2):
        assert max(turn(router, talk)["prompt_n"] for talk in talks) < NEW_TOKENS
        router.chat("B", max_tokens=1).raise_for_status()
    assert router.row(local_id="A")["loads"] == 2


def test_a_key_reads_nothing_from_another_keys_cache_by_any_api(router):
    talks = [Talk("same", key=router.add_key(name), length=50) for name in ("ann", "bob", "cy")]
    assert [turn(router, talk)["cache_n"] for talk in talks] == [0, 0, 0]
    body = {"model": "A", "max_tokens": 2, "messages": talks[0].messages}
    for key, is_cached in ((router.add_key("di"), False), (talks[0].key, True)):
        usage = router.post("/v1/messages", body, headers=bearer(key)).json()["usage"]
        assert (usage["cache_read_input_tokens"] > 150) == is_cached
        assert is_cached or usage["cache_read_input_tokens"] == 0
