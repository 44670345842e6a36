"""KoboldCpp reuses a prompt for its owner alone."""

import pytest

from tests.support.conversations import Talk
from tests.support.gguf import write_gguf


def start(fleet, settings=None, keys=None, **behaviour):
    """Returns the router, and the same conversation on each of two keys."""
    write_gguf(weights := fleet.home / "kobold.gguf", keys=keys)
    model = {"backend_mode": "kobold", "model_param": str(weights), **(settings or {})}
    router = fleet.router("solo", "standalone", {"A": model})
    router.behave(total_slots=1, **behaviour)
    router.start()
    return router, model, *(Talk("same", key=router.add_key(name)) for name in ("ann", "bob"))


@pytest.mark.parametrize("streams", [False, True])
def test_its_last_prompt_is_overwritten_between_two_keys_and_only_then(fleet, streams):
    router, _, ann, bob = start(fleet)
    reused = [talk.turn(router, streams=streams)["users"] for talk in (ann, ann, bob, bob, ann)]
    assert reused == [[], [ann.key[-8:]], [], [bob.key[-8:]], []]
    assert len(fleet.events("start")) == 1


def test_a_request_is_not_sent_if_the_last_prompt_could_not_be_overwritten(fleet):
    router, _, ann, bob = start(fleet, statuses={"/api/v1/generate": 500})
    ann.turn(router)
    assert [router.chat("A", key=bob.key).status_code for _ in range(2)] == [502, 502]
    assert ann.turn(router)["users"] == [ann.key[-8:]]


@pytest.mark.parametrize(
    ("settings", "keys"),
    [({"smartcache": 3}, {}), ({"parallelrequests": 2}, {}), ({}, {"llama.ssm.conv_kernel": 4})],
)
def test_a_cache_that_cannot_be_overwritten_is_turned_off_for_a_second_key(fleet, settings, keys):
    router, _, ann, bob = start(fleet, settings, keys)
    assert [bool(talk.turn(router)["cached"]) for talk in (ann, ann, bob, ann)] == [False, True, False, False]
    assert ["--nofastforward" in each["argv"] for each in fleet.events("start")] == [False, True]
    assert "A has a second owner now" in router.log


def test_sharing_brings_the_cache_back(fleet):
    router, model, ann, bob = start(fleet, {"smartcache": 3})
    ann.turn(router)
    bob.turn(router)
    router.write_model("A", {**model, "router_share_cache": True})
    router.write_model("Later")
    router.row(public_id="Later")  # The node has then read both files.
    ann.turn(router)
    assert bob.turn(router)["users"] == [ann.key[-8:]]
    assert ["--nofastforward" in each["argv"] for each in fleet.events("start")] == [False, True, False]


def test_one_that_caches_nothing_is_left_alone(fleet):
    router, _, ann, bob = start(fleet, {"nofastforward": True, "smartcache": 3})
    assert [talk.turn(router)["cached"] for talk in (ann, bob)] == [0, 0]
    assert len(fleet.events("start")) == 1 and len(fleet.events("request")) == 2
