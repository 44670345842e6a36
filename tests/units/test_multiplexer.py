import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from hostler_common.errors import ProtocolError
from hostler_common.rpc.multiplexer import WINDOW, Multiplexer
from hostler_common.rpc.route_pb2 import Batch, Reply, Request, Spent

sizes = st.sampled_from([0, 1, 1000, WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW])


class Transfer:
    """One direction of one stream."""

    def __init__(self, sent=b""):
        self.sent, self.received = sent, b""


class TwoEnds(RuleBasedStateMachine):
    """Whatever the order of sends, reads, cancels and deliveries, each stream gets exactly its own bytes."""

    streams = Bundle("streams")

    def __init__(self):
        super().__init__()
        self.master, self.node = (Multiplexer(is_node=side, on_output=lambda: None) for side in (False, True))
        self.asked, self.answering, self.up, self.down = {}, {}, {}, {}
        self.ended, self.cancelled = set(), set()
        self.random = random.Random(0)
        self.moved = False

    @rule(target=streams, size=sizes)
    def open(self, size):
        body = self.random.randbytes(size)
        stream = self.master.open(Request(), body)
        self.asked[stream.id], self.up[stream.id], self.down[stream.id] = stream, Transfer(body), Transfer()
        return stream.id

    @rule(to_node=st.booleans())
    def deliver(self, to_node):
        source, sink = (self.master, self.node) if to_node else (self.node, self.master)
        if (batch := source.take_batch()) is not None:
            assert batch.ByteSize() < 2 * 1024 * 1024
            self.answering |= {
                stream.id: stream for stream in sink.receive(Batch.FromString(batch.SerializeToString()))
            }
            self.moved = True

    @rule(number=streams)
    def read(self, number):
        if number in self.answering:
            self.up[number].received += self.node.read(self.answering[number])
        self.down[number].received += self.master.read(self.asked[number])

    @rule(number=streams, size=sizes, end=st.booleans())
    def answer(self, number, size, end):
        if (
            number in self.answering
            and self.up[number].received == self.up[number].sent
            and number not in self.ended
        ):
            data = self.random.randbytes(size)
            self.down[number].sent += data
            self.node.send(self.answering[number], data, reply=Reply(status=200), end=end)
            self.ended |= {number} if end else set()

    @rule(number=streams)
    def cancel(self, number):
        self.master.close(self.asked[number])
        self.cancelled.add(number)

    @invariant()
    def bytes_stay_in_order_and_buffers_within_the_window(self):
        assert all(t.sent.startswith(t.received) for t in (*self.up.values(), *self.down.values()))
        assert all(len(stream.inbox) <= WINDOW for stream in (*self.asked.values(), *self.answering.values()))

    def teardown(self):
        """All but the first stream are read to their end, which the stalled one must not prevent."""
        others = [number for number in list(self.asked)[1:] if number not in self.cancelled]
        self.moved = True
        while self.moved:
            self.moved = False
            for number in others:
                self.read(number)
                self.answer(number, 0, end=True)
            self.deliver(True)
            self.deliver(False)
        for number in others:
            assert self.asked[number].ended and self.down[number].received == self.down[number].sent
        for number in self.asked:
            self.cancel(number)
        self.deliver(True)
        assert not self.master.streams and not self.node.streams


TestTwoEnds = TwoEnds.TestCase
TestTwoEnds.settings = settings(max_examples=60)


def test_frames_queued_together_leave_as_one_message():
    master = Multiplexer(is_node=False, on_output=lambda: None)
    for _ in range(32):
        master.open(Request(), b"{}")
    assert len(master.take_batch().frames) == 32 and master.take_batch() is None


def test_only_tokens_in_the_middle_of_a_reply_may_wait():
    asker, answerer = (Multiplexer(is_node=side, on_output=lambda: None) for side in (False, True))
    asker.open(Request(), b"{}")
    assert asker.is_urgent
    (stream,) = answerer.receive(asker.take_batch())
    urgent = []
    for options in ({"reply": Reply(status=200)}, {}, {"end": True}):
        answerer.send_spent(stream, Spent())
        answerer.send(stream, b"token", **options)
        urgent.append(answerer.is_urgent)
        answerer.take_batch()
    assert urgent == [True, False, True]


def test_each_side_may_open_streams_but_not_under_the_others_ids():
    master, node = (Multiplexer(is_node=side, on_output=lambda: None) for side in (False, True))
    asked, called = master.open(Request(), b"ask"), node.open(Request(), b"call")
    from_master, from_node = master.take_batch(), node.take_batch()
    for side, batch in ((node, from_master), (master, from_node)):
        (stream,) = side.receive(batch)
        side.send(stream, side.read(stream).upper(), reply=Reply(status=200), end=True)
    assert master.receive(node.take_batch()) == node.receive(master.take_batch()) == []
    assert (master.read(asked), node.read(called)) == (b"ASK", b"CALL")
    with pytest.raises(ProtocolError):
        Multiplexer(is_node=True, on_output=lambda: None).receive(from_node)
