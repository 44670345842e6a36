import asyncio

import pytest

from hostler_common.errors import BackendUnreachable
from hostler_mcp.redaction import Redactor
from hostler_node.engines.endpoint import Endpoint


async def test_a_request_to_a_backend_that_has_been_stopped_is_a_refusal():
    endpoint = Endpoint("llama-server", "http://127.0.0.1:1", "/health", "", Redactor([]))
    await endpoint.close()
    with pytest.raises(BackendUnreachable, match="has stopped"):
        await endpoint.fetch("GET", "/tools", None, 100)


async def test_a_connection_is_not_used_again_once_we_have_asked_to_close_it():
    """The server here neither repeats the header nor closes, as one that is slow to close appears to."""
    requests_by_connection = []

    async def serve(reader, writer):
        requests_by_connection.append(requests := [])
        while line := await reader.readline():
            if line == b"\r\n":
                requests.append(line)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        endpoint = Endpoint("server", url, "/", "", Redactor([]))
        for headers in ({"Connection": "close"}, {"Connection": "close"}, {}, {}):
            (await endpoint.open("GET", "/", None, headers)).release()
        await endpoint.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert list(map(len, requests_by_connection)) == [1, 1, 2]
