"""Which replica a prompt goes to."""

from hostler_common.config.timings import Timings
from hostler_common.rpc.route_pb2 import Model, ModelLoad, SentPrompt, SentPrompts, Snapshot
from hostler_master.fleet.pool import SAMPLE, Lease
from hostler_master.fleet.prefix_index import PREFIXES_A_REPLICA, SizedPrompt
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from tests.support.conversations import Talk, words
from tests.units.test_prefixes import prefixes


def snapshot(state="ready", **report):
    return Snapshot(models=[Model(local_id="M", identity="i", state=state, slots=4, **report)])


def cluster(names="ab", **report):
    registry = Registry(lambda: 0, Timings())
    for name in names:
        registry.join(NodeConnection(name, "instance", "1", "here", snapshot(**report)))
    return registry, registry.pools["M", "i"]


def prompt_of(talk):
    return SizedPrompt(prefixes(messages=talk.messages), 0.25)


def send(pool, talk, to=None):
    lease = Lease(pool.replicas[to] if to else pool.choose(0, bool, prompt_of(talk)), pool)
    lease.note_prompt(prompt_of(talk))
    talk.go_on()
    return lease


def chosen(pool, talk):
    return pool.choose(0, bool, prompt_of(talk)).node.node_id


def long_talk(pool, name, to):
    talk = Talk(name, length=2000)
    talk.go_on()
    talk.messages[-1]["content"] = words(name, 4000)
    send(pool, talk, to).release()
    return talk


def test_a_conversation_bears_some_load_and_leaves_before_a_long_unread_prompt():
    _, pool = cluster()
    talk = long_talk(pool, "mine", "a")
    for name in "xyz":
        send(pool, Talk(name, length=10), "a").note_first_token()
    assert chosen(pool, talk) == "a"
    huge = send(pool, Talk("huge", length=30_000), "a")
    assert chosen(pool, talk) == "b"
    huge.note_first_token()
    huge.release()
    assert chosen(pool, talk) == "a" and pool.replicas["a"].unread_tokens == 0


def test_conversations_that_share_a_system_prompt_spread():
    _, pool = cluster("abcd")
    leases = [send(pool, Talk(name, system=words("system", 5000), length=50)) for name in range(12)]
    assert len({lease.replica for lease in leases}) >= 3


def test_a_conversation_is_found_among_more_replicas_than_are_compared():
    _, pool = cluster([f"n{number}" for number in range(10 * SAMPLE)])
    talks = {f"n{number}": long_talk(pool, number, f"n{number}") for number in range(0, 10 * SAMPLE, 7)}
    assert all(chosen(pool, talk) == name for name, talk in talks.items())


def test_two_masters_choose_alike_whatever_order_the_nodes_joined_in():
    (_, first), (registry, second) = cluster("abcd"), cluster("dbca")
    talks = [Talk(name) for name in range(20)]
    assert [chosen(first, talk) for talk in talks] == [chosen(second, talk) for talk in talks]
    talk = long_talk(first, "mine", "c")
    sent = SentPrompt(local_id="M", prefixes=prompt_of(talk).worth_remembering)
    registry.note_prompts(registry.nodes["c"], SentPrompts(prompts=[sent]))
    assert chosen(second, talk) == "c"
    registry.note_prompts(
        registry.nodes["c"], SentPrompts(loads={"M": ModelLoad(requests=1, unread_tokens=40_000)})
    )
    assert chosen(second, talk) != "c"


def test_an_unload_loses_the_cache_unless_it_is_saved():
    for saves in (True, False):
        registry, pool = cluster(saves_conversations=saves)
        talk = long_talk(pool, "mine", "b")
        for node in registry.nodes.values():
            registry.update(node, snapshot("stopped", saves_conversations=saves))
        assert chosen(pool, talk) == ("b" if saves else "a")


def test_a_cold_model_goes_to_a_sleeper_and_then_to_weights_in_ram():
    registry, pool = cluster("abc", state="stopped")
    registry.update(registry.nodes["b"], snapshot("stopped", has_weights_in_ram=True))
    assert chosen(pool, Talk("new")) == "b"
    registry.update(registry.nodes["c"], snapshot("sleeping"))
    assert chosen(pool, Talk("new")) == "c"


def test_the_oldest_prefixes_are_forgotten():
    _, pool = cluster()
    talk = long_talk(pool, "mine", "a")
    pool.prefixes.add(pool.replicas["b"], range(2 * PREFIXES_A_REPLICA))
    assert not pool.prefixes.known(prompt_of(talk))
