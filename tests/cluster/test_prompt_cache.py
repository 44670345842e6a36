"""A conversation's cache outlasts its slot and its backend, and serves its owner alone."""

import json
import os
import stat

import pytest

from tests.cluster.test_memory import flag
from tests.support.conversations import Talk, words
from tests.support.processes import free_port, until
from tests.support.router import content

NEW_WORDS = 25  # A later turn reads no more, unless its conversation was lost.


def start(fleet, slots=2, model=None, behaviour=None, room="20GB"):
    router = fleet.router("solo", "standalone", {"A": model or {}, "B": {}})
    router.behave(total_slots=slots, **behaviour or {})
    return router.start(models={"prompt_cache": room})


def files(router):
    return list(router.folder.glob("router-store/node-solo/prompt-cache/*/*"))


def swap(router):
    content(router.chat("B"))


@pytest.mark.parametrize("streams", [False, True])
def test_conversations_with_one_system_prompt_outlast_their_slots_and_swaps(fleet, streams):
    router = start(fleet)
    talks = [Talk(name, system=words("system", 2000)) for name in "abcde"]
    first = [talk.turn(router, streams=streams) for talk in talks]
    assert all(turn["cached"] > 1700 for turn in first[1:])
    for _ in range(2):
        assert max(talk.turn(router, streams=streams)["read"] for talk in talks) <= NEW_WORDS
        swap(router)
    assert len(files(router)) == len(talks) and fleet.loads() == ["A", "B", "A", "B"]


def test_conversations_that_run_at_once_find_their_caches(fleet):
    router, talks = start(fleet), [Talk(name) for name in "abcdef"]

    def converse(talk):
        return [talk.turn(router)["read"] for _ in range(5)][1:]

    assert max(max(each.result()) for each in [fleet.later(converse, talk) for talk in talks]) <= NEW_WORDS


def test_a_conversation_outlasts_a_ttl_and_an_unload_and_not_its_node(fleet):
    router, talk = start(fleet, model={"router_ttl": 0.3}), Talk("a")
    talk.turn(router)
    router.row(local_id="A", state="stopped")
    assert talk.turn(router)["read"] <= NEW_WORDS
    router.admin("unload", model="A").raise_for_status()
    (file,) = files(router)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    assert talk.turn(router)["read"] <= NEW_WORDS
    router.stop()
    assert not files(router)


@pytest.mark.parametrize("length", [100, 3000])
@pytest.mark.parametrize("room", ["20GB", 0])
def test_no_key_is_given_what_another_has_cached(fleet, length, room):
    router = start(fleet, slots=1, room=room)
    ann, bob = (Talk("same", key=router.add_key(name), length=length) for name in ("ann", "bob"))
    ann.turn(router)
    assert bob.turn(router, id_slot=0, cache_prompt=True)["cached"] == 0
    assert bob.turn(router)["users"] == [bob.key[-8:]]
    assert ann.turn(router)["users"] == [ann.key[-8:]] * bool(room)
    assert bool(files(router)) == bool(room) and flag(fleet.wait_for("start"), "--cache-ram") == "0"


def test_a_refused_request_does_not_make_a_slot_its_own(fleet):
    router = start(fleet, slots=1, room=0)
    ann, bob = (Talk("same", key=router.add_key(name)) for name in ("ann", "bob"))
    ann.turn(router)
    assert router.chat("A", key=bob.key, messages=bob.messages, status=400).status_code == 400
    assert bob.turn(router)["cached"] == 0


def test_a_team_may_share_one_cache_and_a_client_may_divide_its_own(fleet):
    router = start(fleet, model={"router_share_cache": True})
    ann, bob, cy = (Talk("same", key=router.add_key(name)) for name in ("ann", "bob", "cy"))
    ann.turn(router)
    assert bob.turn(router)["users"] == [ann.key[-8:]]
    assert cy.turn(router, cache_salt="own")["cached"] == 0
    assert Talk("same").turn(router, lora=[{"id": 0, "scale": 0.5}])["cached"] == 0


def test_a_file_is_never_restored_for_other_weights_or_another_cache_type(fleet):
    router, talk = start(fleet), Talk("a")
    talk.turn(router)
    swap(router)
    os.utime(fleet.home / "weights.gguf")
    assert talk.turn(router)["cached"] == 0
    swap(router)
    router.write_model("A", {"quantkv": "q8_0"})
    until(lambda: router.admin("load", model="A") and "q8_0" in fleet.events("start")[-1]["argv"])
    assert talk.turn(router)["cached"] == 0 and not fleet.events("slot", action="restore")


@pytest.mark.parametrize("fault", ["ignores_restores", "disk_full", "cuts_files"])
def test_a_fault_in_saving_costs_only_speed(fleet, fault):
    router = start(fleet, slots=1, behaviour={"slot_fault": fault})
    talks = [Talk("same", key=router.add_key(name)) for name in ("ann", "bob")]
    assert {talk.turn(router)["cached"] for _ in range(5) for talk in talks} == {0}
    assert len(fleet.events("slot", action="restore")) == (6 if fault == "ignores_restores" else 0)
    assert fault == "ignores_restores" or not files(router)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 100)])
def test_a_damaged_file_is_dropped_and_the_conversation_goes_on(fleet, damage):
    router, talk = start(fleet), Talk("a")
    talk.turn(router)
    swap(router)
    damage(*files(router))
    assert talk.turn(router)["cached"] == 0 and not files(router)
    assert talk.turn(router)["read"] <= NEW_WORDS


def test_the_files_keep_within_their_room(fleet):
    router = start(fleet, slots=1, room="1MB")
    for name, length in (("learned from", 500), *((name, 4000) for name in "abcd"), ("huge", 20_000)):
        Talk(name, length=length).turn(router)
    swap(router)
    assert 1 < len(files(router)) < 5 and sum(file.stat().st_size for file in files(router)) <= 2**20
    assert "is not saved, as it is over models.prompt_cache" in router.log


def test_a_disk_that_hangs_does_not_hold_up_a_swap(fleet):
    router = start(fleet, behaviour={"slot_fault": "slow_disk"})
    Talk("a", length=100).turn(router)
    swap(router)
    assert fleet.events("slot", action="save") and not files(router)


def test_a_request_that_leaves_during_a_save_loses_nobody_a_conversation(fleet):
    router, talk = start(fleet, slots=1, behaviour={"slot_fault": "slow_disk"}), Talk("a")
    talk.turn(router)
    with router.http.stream("POST", "/v1/chat/completions", **leaving_request(router)):
        fleet.wait_for("slot", action="save")
    router.row(local_id="A", leases=0)
    later = fleet.later(talk.turn, router)
    fleet.open("disk")
    assert later.result()["read"] <= NEW_WORDS and len(fleet.events("request")) == 2


def leaving_request(router):
    router.edit(limits={"keepalive": 0.1})  # Its head then comes before the engine has it.
    router.admin("reload").raise_for_status()
    body = {"model": "A", "messages": Talk("b").messages, "stream": True}
    return {"json": body, "headers": {"Authorization": f"Bearer {router.add_key('other')}"}}


def test_idle_conversations_are_saved_before_a_shared_context_needs_their_room(fleet):
    router = start(fleet, slots=4, behaviour={"n_ctx": 2000})
    talks = [Talk(name, length=600) for name in "abc"]
    for talk in talks:
        talk.turn(router, max_tokens=10)
    assert [event["action"] for event in fleet.events("slot")] == ["save", "erase"]
    assert max(talk.turn(router, max_tokens=10)["read"] for talk in talks) <= NEW_WORDS


def test_the_next_to_lose_its_slot_is_saved_while_nothing_runs(fleet):
    router = start(fleet)
    for name in "ab":
        Talk(name).turn(router)
    until(lambda: files(router))
    Talk("c").turn(router)
    assert [event["slot"] for event in fleet.events("slot", action="save")][:1] == [0]
    assert len(fleet.events("slot", slot=0)) == 1


def test_a_short_completion_goes_on_in_its_slot(fleet):
    router = start(fleet)

    def cached(text):
        reply = router.post("/v1/completions", {"model": "A", "prompt": text, "recall": True})
        return json.loads(reply.json()["choices"][0]["text"])["cached"]

    assert [cached(words("code", count)) for count in (50, 60)] == [0, 49]


def test_a_flag_that_the_node_overrides_is_named(fleet):
    router = start(fleet, model={"router_extra_args": ["-cram", "4096"]})
    assert "--cache-ram is not used" in str(router.row(local_id="A")["warnings"])


def test_a_llama_server_in_a_command_keeps_conversations_too(fleet):
    router = start(fleet)
    (program := router.folder / "llama-server").symlink_to(router.fake("llama"))
    command = [
        str(program),
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
        "--model",
        str(fleet.home / "weights.gguf"),
    ]
    document = {"engine": "command", "command": command, "health": "/health", "gpus": 1}
    router.write_model("C.model.yaml", document | {"env": {"LLAMA_API_KEY": "{key}"}})
    router.row(local_id="C", available=True)
    talk = Talk("a", "C")
    talk.turn(router)
    swap(router)
    assert talk.turn(router)["read"] <= NEW_WORDS and fleet.loads().count("B") == 1


def test_someone_elses_llama_server_caches_for_one_owner_only(fleet):
    router, port = start(fleet), free_port()
    command = [router.fake("llama"), "--host", "127.0.0.1", "--port", str(port)]
    fleet.helper(command, cwd=router.models, env={"LLAMA_API_KEY": "its-key-3f9a"})
    url = f"http://127.0.0.1:{port}"
    router.write_model(
        "E.model.yaml", {"engine": "external", "url": url, "health": "/health", "api_key": "its-key-3f9a"}
    )
    router.row(local_id="E", state="ready")
    ann, bob = (Talk("same", "E", router.add_key(name)) for name in ("ann", "bob"))
    assert [talk.turn(router)["cached"] > 0 for talk in (ann, ann, bob, ann)] == [False, True, False, False]
    assert "share_cache: true" in router.log


def test_vllm_is_given_a_salt_for_each_owner_that_no_client_can_choose(fleet):
    model = {
        "engine": "vllm",
        "weights": "Qwen/Qwen3-8B",
        "gpus": 0,
        "env": {"PATH": f"{fleet.home / 'solo'}:${{PATH}}"},
    }
    router = fleet.standalone({"V.model.yaml": model, "S.model.yaml": model | {"share_cache": True}})
    (router.folder / "vllm").symlink_to(router.fake("server"))
    ann, bob = router.add_key("ann"), router.add_key("bob")

    def salt(model, key, **fields):
        content(router.chat(model, key=key, **fields))
        return json.loads(fleet.events("request")[-1]["raw"]).get("cache_salt")

    own = salt("V", ann)
    assert own == salt("V", ann) and len({own, salt("V", bob), salt("V", bob, cache_salt=own)}) == 3
    assert (salt("S", ann), salt("S", bob, cache_salt="x")) == (None, "x")
