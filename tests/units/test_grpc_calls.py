"""Our end of a gRPC call, on real sockets. test_node_route.py has grpcio at the other end."""

import asyncio
import random
import struct

import pytest

from hostler_common import grpc_calls
from hostler_common.errors import LinkDown, ProtocolError, WrongToken
from hostler_common.grpc_calls import MAX_MESSAGE_BYTES, WINDOW_BYTES, Connection, Status
from hostler_common.route_pb2 import Frame


@pytest.fixture
async def server():
    """Its `calls` are a queue of the server's ends, and `dial()` gives a client's connection and call."""
    loop, calls, connections = asyncio.get_running_loop(), asyncio.Queue(), []

    def accept():
        connections.append(Connection(lambda _, call: calls.put_nowait(call)))
        return connections[-1]

    async def dial():
        _, connection = await loop.create_connection(Connection, *listener.address)
        connections.append(connection)
        return connection, connection.open_call("http", "master", "/a/B", {"session": "s"})

    async with await loop.create_server(accept, "127.0.0.1", 0) as listener:
        listener.address, listener.calls, listener.dial = listener.sockets[0].getsockname(), calls, dial
        yield listener
        for connection in connections:
            connection.abort(LinkDown("the test has ended"))


async def test_messages_of_every_size_arrive_whole_and_in_order_past_several_windows(server):
    (_, ours), rng = await server.dial(), random.Random(0)
    theirs = await server.calls.get()
    sent = [Frame(data=rng.randbytes(size)) for size in (0, 1, 16_380, 70_000, MAX_MESSAGE_BYTES - 8) * 3]

    async def write(call):
        for message in sent:
            await call.write(message)

    async def read(call):
        return [await call.read(Frame) for _ in sent]

    assert (await asyncio.gather(read(ours), read(theirs), write(ours), write(theirs)))[:2] == [sent, sent]
    assert (theirs.headers[":path"], theirs.headers["session"]) == ("/a/B", "s")


async def test_a_reader_that_stalls_stops_its_own_writer_and_no_other_call(server):
    connection, stalled = await server.dial()
    other = connection.open_call("http", "master", "/a/B", {})
    unread, read = await server.calls.get(), await server.calls.get()
    written = 0
    while stalled.has_room:
        await stalled.write(Frame(data=bytes(100_000)))
        await other.write(Frame(stream=1))
        await read.read(Frame)
        written += 1
        assert written * 100_000 < WINDOW_BYTES + 200_000
    await other.write(Frame(stream=2))
    assert (await read.read(Frame)).stream == 2
    assert all([(await unread.read(Frame)).data for _ in range(written)])


async def test_a_status_follows_the_last_message_with_its_text(server):
    _, ours = await server.dial()
    theirs = await server.calls.get()
    await theirs.write(Frame(stream=7))
    theirs.finish(Status.UNAUTHENTICATED, "100% wrong: é\n")
    assert (await ours.read(Frame)).stream == 7
    with pytest.raises(WrongToken, match="100% wrong: é\n"):
        await ours.read(Frame)


@pytest.mark.parametrize("prefix", [(True, 1), (False, MAX_MESSAGE_BYTES + 1)])
async def test_a_compressed_or_oversized_message_is_refused_at_its_first_bytes(server, prefix):
    connection, _ = await server.dial()
    connection.h2.send_data(1, struct.pack(">?I", *prefix))
    connection.flush()
    with pytest.raises(ProtocolError):
        await (await server.calls.get()).read(Frame)


async def test_pings_keep_a_quiet_peer_and_find_a_dead_one(server, monkeypatch):
    monkeypatch.setattr(grpc_calls, "TICK_SECONDS", 0.02)
    _, quiet = await server.dial()
    theirs_quiet = await server.calls.get()
    for _ in range(2):  # so that the quiet one has been so for twice as long as a dead one may
        dead, _ = await server.dial()
        theirs_dead = await server.calls.get()
        dead.flush = dead._timer.cancel  # it neither answers nor gives up
        dead._timer.cancel()
        with pytest.raises(LinkDown, match="does not answer"):
            await theirs_dead.read(Frame)
    await quiet.write(Frame(stream=1))
    assert (await theirs_quiet.read(Frame)).stream == 1


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: master\r\n\r\n"])
async def test_a_connection_that_makes_no_call_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(grpc_calls, "TICK_SECONDS", 60 if sent else 0.02)
    reader, writer = await asyncio.open_connection(*server.address)
    writer.write(sent)
    assert len(await asyncio.wait_for(reader.read(), 20)) < 200
    writer.close()
