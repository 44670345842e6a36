import asyncio

from hostler_common.config.file import read_config
from hostler_mcp.npx import NpxStarts
from hostler_node.readers.folder import ModelFolder
from hostler_node.system.processes import Launcher
from hostler_node.tools.client.connection import ServerConnection


async def test_a_connection_stops_at_whichever_point_of_its_handshake_it_is_cancelled(fleet):
    """The MCP SDK turns some cancellations into errors, which must not be taken for a reason to reconnect."""
    node = fleet.router("solo", "standalone", {"M": fleet.with_tools(fleet.http_server(mode="sessions"))})
    node.write_config()
    config = read_config(node.config).require_config()
    model, loop = ModelFolder(config).scan().models["M"], asyncio.get_running_loop()
    seconds, handshakes_done = 0.0, 0
    while handshakes_done < 10:
        connection = ServerConnection(model, "H", Launcher(config), NpxStarts(), config.limits, lambda: None)
        task = asyncio.create_task(connection.run())
        loop.call_later(seconds, task.cancel)
        await asyncio.wait([task], timeout=seconds + 10)
        assert task.cancelled(), f"still running after a cancel at {seconds:.4f} s"
        handshakes_done += "tools" in connection.capabilities
        seconds = seconds * 1.02 + 0.0001
