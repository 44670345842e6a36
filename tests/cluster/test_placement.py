"""Which replica a request goes to."""

import time
from collections import Counter

from tests.support.conversations import Talk
from tests.support.processes import until
from tests.support.router import content


def test_a_loaded_replica_is_preferred_and_then_one_that_need_not_evict(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"A": {}, "B": {}})
    master.admin("load", model="A", node_id="a")
    assert {(model, content(master.chat(model))) for model in "ABABAB"} == {("A", "a"), ("B", "b")}
    assert fleet.loads() == ["A", "B"]


def test_a_burst_for_a_cold_model_starts_one_load(fleet):
    master = fleet.master()
    for name in "abc":
        fleet.node(name, {"M": {}}).behave(load_gate="loaded")
    burst = [fleet.later(master.chat, "M", messages=[{"content": str(n)}]) for n in range(20)]
    master.row(leases=20)
    fleet.open("loaded")
    assert len({content(reply.result()) for reply in burst}) == 1 and fleet.loads() == ["M"]


def test_lasting_saturation_spills_to_a_further_replica(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"M": {"parallelrequests": 1}})
    fleet.later(master.chat, "M", {"gate": "end"})
    first = fleet.wait_for("request")["node"]
    queued = fleet.later(master.chat, "M")
    master.row(node_id=first, leases=2)  # a brief queue is cheaper than a load
    until(
        lambda: (
            fleet.later(master.chat, "M", messages=[{"content": str(time.time())}])
            and len(fleet.loads()) == 2
        )
    )
    fleet.open("end")
    assert content(queued.result()) == first


def test_turns_of_a_conversation_return_to_their_replica(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"M": {}})
        master.admin("load", model="M", node_id=name)
    homes = []
    for topic in range(6):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"topic {topic}"}]
        turns = [messages + [{"role": "assistant", "content": "and"}] * turn for turn in range(3)]
        homes.append("".join(content(master.chat("M", messages=turn)) for turn in turns))
    assert set(homes) == {"aaa", "bbb"}


def test_every_master_sends_a_conversation_to_the_replica_that_has_it(fleet):
    first, second = fleet.master("first"), fleet.master("second")
    for name in "ab":
        fleet.node(name, {"A": {}}).behave(total_slots=2)
        first.admin("load", model="A", node_id=name)
    talks = [Talk(name, length=3000) for name in "stuvwx"]
    first.admin("drain", node_id="a")  # So all begin on b, wherever their openings would put them.
    for talk in talks:
        talk.turn(first)
    first.admin("resume", node_id="a")
    first.stop()
    first.start()
    for master in (second, first):
        until(lambda master=master: len(master.rows(loaded=True, available=True)) == 2)
        assert [talk.turn(master)["node"] for talk in talks] == ["b"] * 6


def test_a_cold_model_loads_where_its_conversation_is_saved(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"A": {}}).behave(total_slots=1)
    talks = {name: Talk(name, length=3000) for name in "ab"}
    for name, other in ("ab", "ba"):
        master.admin("drain", node_id=other)
        talks[name].turn(master)
        master.admin("unload", model="A")
        master.admin("resume", node_id=other)
    for name, talk in talks.items():
        turn = talk.turn(master)
        assert turn["node"] == name and turn["cached"] > 3000
        master.admin("unload", model="A")


def test_tool_calls_stay_at_home_while_it_is_up_and_only_go_where_mcp_is_on(fleet):
    master, model = fleet.master(), fleet.with_tools()
    fleet.node("off", {"M": {**model, "mcp_enabled": False}})
    fleet.node("m", {"M": model})
    assert master.call_json("M", "whoami")["node"] == "m"
    for name in "az":
        fleet.node(name, {"M": model})
    master.stop()
    master.start()
    assert [master.call_json("M", "whoami")["calls"] for _ in range(5)] == [2, 3, 4, 5, 6]
    until(lambda: len(master.ids()) == 4)
    assert set(master.ids().values()) == {"M"}
    master.admin("drain", node_id="m")
    moved = master.call_json("M", "whoami")["node"]
    master.admin("resume", node_id="m")
    assert moved in "az" and {master.call_json("M", "whoami")["node"] for _ in range(5)} == {moved}


def test_affinity_keys_spread_users_and_each_stays_put_when_a_node_joins(fleet):
    master = fleet.master()

    def places():
        return [master.call_json("M", "whoami", affinity=f"user-{n}")["node"] for n in range(20)]

    for name in "ab":
        fleet.node(name, {"M": fleet.with_tools()})
    before = places()
    fleet.node("c", {"M": fleet.with_tools()})
    assert set(before) == {"a", "b"} and places() == before


def test_a_replica_that_fails_fast_is_rested_and_used_again_once_healed(fleet):
    master = fleet.master()
    bad, good = (fleet.node(name, {"M": {}}) for name in ("bad", "good"))
    bad.behave(status=503)
    good.behave(delay=0.2)
    for name in ("bad", "good"):
        master.admin("load", model="M", node_id=name)

    def ask(batch):
        return [content(master.chat("M", messages=[{"content": f"{batch} {n}"}])) for n in range(10)]

    answers = Counter(node for batch in [fleet.later(ask, n) for n in range(10)] for node in batch.result())
    assert answers == {"good": 100} and len(fleet.events("request", node="bad")) <= 20
    bad.behave()
    until(lambda: "bad" in ask(time.time()), 40)


def test_a_drained_node_takes_nothing_new_and_finishes_what_it_has(fleet):
    master, _ = fleet.cluster({"M": {}})
    running = fleet.later(master.chat, "M", {"gate": "end"}, "done")
    fleet.wait_for("request")
    master.admin("drain", node_id="a")
    assert master.chat("M").status_code == 503 and master.nodes(state="drained")
    fleet.open("end")
    assert content(running.result()) == "done"
    master.admin("resume", node_id="a")
    assert content(master.chat("M")) == "a"
