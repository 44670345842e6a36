"""Sends the progress of an MCP request ahead of its outcome."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable

import msgspec

from hostler_common.apis.base import NDJSON
from hostler_common.apis.mcp import ProgressLine
from hostler_common.rpc.route_pb2 import Reply
from hostler_common.tasks import Wakeup
from hostler_node.wire.exchange import Exchange
from hostler_node.wire.results import ToolResult

MAX_UNSENT = 256  # for a slow client the oldest is dropped, as each report replaces the one before
MAX_MESSAGE_LENGTH = 4000


class ProgressRelay:
    """Owns one reply. That stays plain JSON unless a report comes, and can be retried until then."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._unsent: deque[bytes] = deque(maxlen=MAX_UNSENT)
        self._changed = Wakeup()

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        """Queues a report without waiting, so that a slow client cannot hold up a shared server."""
        fields: dict[str, float | int | str] = {
            name: int(number) if number.is_integer() and abs(number) < 2**53 else number
            for name, number in (("progress", progress), ("total", total))
            if number is not None and math.isfinite(number)
        }
        if message is not None:
            fields["message"] = message[:MAX_MESSAGE_LENGTH]
        if "progress" in fields:
            self._unsent.append(_line(ProgressLine(progress=fields)))
            self._changed.fire()

    async def send_with(self, work: Awaitable[ToolResult]) -> None:
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._changed.fire())
        try:
            await self._send_reports_until(task)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        result = task.result()
        if not self._exchange.status:
            await self._exchange.send_json(result.body, rpc_error=result.rpc_error)
        else:
            last = ProgressLine(outcome=msgspec.Raw(result.body), error_kind=result.rpc_error)
            await self._exchange.send(_line(last), end=True)

    async def _send_reports_until(self, task: asyncio.Future[ToolResult]) -> None:
        while self._unsent or not task.done():
            if not self._unsent:
                await self._changed.wait()
                continue
            lines = b"".join(self._unsent)
            self._unsent.clear()
            head = None if self._exchange.status else Reply(status=200, content_type=NDJSON)
            await self._exchange.send(lines, head)


def _line(line: ProgressLine) -> bytes:
    return msgspec.json.encode(line) + b"\n"
