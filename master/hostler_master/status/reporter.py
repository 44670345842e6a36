"""Gives each finished request's record to all that read it."""

import logging

from hostler_master.accounts.tally import Tally
from hostler_master.routing.record import RequestRecord
from hostler_master.status.history import History
from hostler_master.status.metrics import Metrics
from hostler_master.status.request_log import log_record

log = logging.getLogger("hostler.master")


class Reporter:
    def __init__(self, tally: Tally, metrics: Metrics, history: History) -> None:
        self._tally = tally
        self._metrics = metrics
        self._history = history

    def report(self, record: RequestRecord) -> None:
        if record.caller and record.status != 401:
            self._tally.note_use(record.caller, record.ended_at)
        if record.method == "GET" and record.status == 200 and not log.isEnabledFor(logging.DEBUG):
            return  # probes, scrapes and dashboards poll, and would bury the rest
        if record.jobs and record.operation != "load":
            self._tally.add(
                record.ended_at,
                record.caller,
                record.model,
                record.jobs,
                record.prompt_tokens,
                record.completion_tokens,
                record.tool_calls,
            )
        self._metrics.observe(record)
        log_record(record)
        self._history.add(record)
