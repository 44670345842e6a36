from pathlib import Path

import pytest

from hostler_common.sizes import GB, MB
from hostler_node.prompt_cache.cached import RATE_SECONDS, Cached, Costs, Prompt
from hostler_node.prompt_cache.index import KEPT_SECONDS, MAX_UNUSED_OPENINGS, Index, SavedConversation
from hostler_node.prompt_cache.slots import SlotTable
from tests.support.conversations import Talk, words
from tests.units.test_prefixes import prefixes


def prompt(talk, owner="ann"):
    return Prompt(owner, owner, prefixes(scope=owner, messages=talk.messages))


def saved(index, talk, owner="ann", size=MB, at=0):
    file = SavedConversation(
        "build", Cached(prompt(talk, owner), 1000, 1010), Path(), size, at, is_whole=True
    )
    index.files.append(file)
    return file


def test_whoever_has_the_most_loses_their_oldest():
    index = Index()
    others = saved(index, Talk("b"), "bob", at=0)
    own = [saved(index, Talk(number), at=number + 1) for number in range(4)]
    assert index.drop_beyond(3 * MB) == own[:2] and others in index.files
    assert index.drop_expired(KEPT_SECONDS + 3.5) == [others, own[2]]


def test_a_batch_of_single_requests_is_not_all_saved_and_conversations_still_are():
    index, talk = Index(), Talk("next")
    for number in range(MAX_UNUSED_OPENINGS):
        saved(index, Talk(number, length=5))
    assert not index.takes(prompt(talk)) and index.takes(prompt(talk, "bob"))
    talk.go_on()
    assert index.takes(prompt(talk))


def test_a_later_turn_or_an_edit_replaces_its_file_and_a_sibling_does_not():
    index, system = Index(), words("system", 5000)
    talk, sibling = Talk("a", system=system, length=10), Talk("b", system=system, length=10)
    first, _ = saved(index, talk), saved(index, sibling)
    talk.go_on()
    assert index.drop_earlier_turns(second := saved(index, talk)) == [first]
    talk.messages[-1]["content"] = "Another question."
    assert index.drop_earlier_turns(saved(index, talk)) == [second]


@pytest.mark.parametrize(("disk_rate", "is_saved"), [(GB, True), (50 * MB, False)])
def test_nothing_is_saved_that_is_quicker_to_read_again(disk_rate, is_saved):
    costs = Costs(bytes_per_token=128 * 1024)
    costs.note_read(4000, 1)
    costs.note_written(disk_rate, 1, now=1000)
    table = SlotTable(1, 0, costs, can_save=True)
    (slot,) = table.slots
    slot.is_empty, slot.cached, slot.tokens = False, Cached(prompt(Talk("a")), 8000, 8000), 8000
    assert table.plan(prompt(Talk("b")), 0, None, 1000).save == [slot] * is_saved
    assert table.plan(prompt(Talk("b")), 0, None, 1000 + RATE_SECONDS).save == [slot]


def test_a_save_that_would_pause_other_replies_for_long_waits_until_there_are_none():
    costs = Costs(bytes_per_token=MB)
    costs.note_read(100, 1)
    table = SlotTable(2, 0, costs, can_save=True)
    idle, other = table.slots
    idle.is_empty, idle.cached, idle.tokens = False, Cached(prompt(Talk("a")), 20_000, 20_000), 20_000
    assert table.is_worth_saving(idle, 0)
    other.is_busy = True
    assert not table.is_worth_saving(idle, 0)
