"""Who writes a tool's examples, and how long they are kept."""

import pytest
import sqlalchemy as sql

from hostler_common.rpc.examples import WRITE_SECONDS, Claim, Written
from hostler_master.store import examples
from hostler_master.store.migrations import migrate
from hostler_master.store.usage import DAY
from hostler_node.tools.selection.examples import SubjectExamples
from hostler_node.tools.tool_list import ToolList


@pytest.fixture
def store(tmp_path):
    migrate(engine := sql.create_engine(f"sqlite:///{tmp_path}/store.db"))
    with engine.begin() as connection:
        yield connection
    engine.dispose()


def test_a_claim_lapses_and_only_another_model_tries_where_one_has_failed(store):
    assert examples.claim(store, "v", "M", "a", 0) is examples.claim(store, "v", "M", "a", 1) is Claim.GRANTED
    assert examples.claim(store, "v", "M", "b", 2) is Claim.TAKEN
    assert examples.claim(store, "v", "M", "b", 2 + WRITE_SECONDS) is Claim.GRANTED
    examples.save(store, "v", "M", Written([], "no usable line"), 0)
    assert examples.claim(store, "v", "M", "a", 0) is Claim.ALREADY_WRITTEN
    assert examples.claim(store, "v", "Better", "a", 0) is Claim.GRANTED
    examples.save(store, "v", "Better", Written(["a b"]), 0)
    assert examples.claim(store, "v", "M", "a", 0) is Claim.ALREADY_WRITTEN


def test_only_the_written_examples_of_tools_that_are_long_gone_are_deleted(store):
    examples.note_tools(store, "shop", {"kept": "1", "gone": "2", "corrected": "3"}, 0)
    for version in "123":
        examples.save(store, version, "M", Written([version]), 0)
    examples.correct(store, "shop", "corrected", ["mine"])
    examples.note_tools(store, "shop", {"kept": "1"}, 90 * DAY)
    examples.delete_unused(store, 91 * DAY)
    found = {row.tool: row.examples_under("M") for row in examples.read_tools(store, "shop")}
    assert found == {"kept": ["1"], "corrected": ["mine"]}
    assert examples.claim(store, "2", "M", "a", 91 * DAY) is Claim.GRANTED


def test_a_tool_that_keeps_changing_keeps_its_examples_and_is_soon_not_asked_for():
    subject = SubjectExamples(ToolList({}))
    subject.take({"clock": "1"}, {"clock": ["what time is it"]})
    subject.take({"clock": "2"}, {})
    assert subject.examples.by_tool == {"clock": ["what time is it"]} and list(subject.missing) == ["clock"]
    assert [subject.may_ask("clock", text, 0) for text in "abcda"] == [True, True, True, False, True]
    assert subject.may_ask("other", "d", 0) and subject.may_ask("clock", "d", DAY)
    subject.take({"clock": "1"}, {})  # This is a reset.
    assert not subject.examples.by_tool
