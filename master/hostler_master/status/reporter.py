"""Gives each finished request's record to all that read it."""

import asyncio
import logging

from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.routing.record import RequestRecord
from hostler_master.status.history import History
from hostler_master.status.metrics import Metrics
from hostler_master.status.request_log import log_record
from hostler_master.status.traffic import Traffic

log = logging.getLogger("hostler.master")

GATHER_SECONDS = 0.05


class Reporter:
    """Passes on each record.

    Usage is counted at once, as limits depend on it. The rest is done in batches, at half the cost, so call
    `flush` before reading any of it.
    """

    def __init__(self, buffer: UsageBuffer, metrics: Metrics, history: History, traffic: Traffic) -> None:
        self._buffer = buffer
        self._metrics = metrics
        self._history = history
        self._traffic = traffic
        self._gathered: list[RequestRecord] = []

    def report(self, record: RequestRecord) -> None:
        if record.caller and record.status != 401:
            self._buffer.note_use(record.caller, record.ended_at)
            if record.key_name not in ("", record.caller):
                self._buffer.note_use(record.key_name, record.ended_at)
        is_plain_read = record.method in ("GET", "HEAD") and record.status in (200, 307)
        if is_plain_read and not log.isEnabledFor(logging.DEBUG):
            return  # probes, scrapes and dashboards poll, and would bury the rest
        if record.jobs and record.operation != "load":
            self._buffer.add(
                record.ended_at,
                record.caller,
                record.model,
                record.jobs,
                record.prompt_tokens,
                record.completion_tokens,
                record.tool_calls,
            )
        if not self._gathered:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self.flush)
        self._gathered.append(record)

    def flush(self) -> None:
        records, self._gathered = self._gathered, []
        for record in records:
            self._metrics.observe(record)
            log_record(record)
            self._history.add(record)
            self._traffic.add(record)
