"""What Hostler needs of uvloop. These fail on a version that is too old."""

import asyncio
import socket

import pytest
import uvloop


@pytest.mark.parametrize("method", ["create_connection", "create_unix_connection"])
def test_a_connection_that_is_cancelled_as_it_opens_closes_its_descriptor_once(method):
    """A load or a request may be cancelled there. A second close would hit the store, or another caller."""

    async def cancel_while_opening(ours):
        opening = asyncio.create_task(
            getattr(asyncio.get_running_loop(), method)(asyncio.Protocol, sock=ours)
        )
        await asyncio.sleep(0)
        opening.cancel()
        await asyncio.wait([opening])
        assert opening.cancelled()

    with socket.create_server(("127.0.0.1", 0)) as server:
        if method == "create_unix_connection":
            ours, theirs = socket.socketpair()
            theirs.close()
        else:
            ours = socket.create_connection(server.getsockname())
        uvloop.run(cancel_while_opening(ours))
    assert ours.detach() == -1
