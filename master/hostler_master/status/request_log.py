"""Writes a finished request's record as one line of the log."""

import logging

from hostler_common.logs import log_request
from hostler_master.routing.record import Attempt, RequestRecord

log = logging.getLogger("hostler.master")


def log_record(record: RequestRecord) -> None:
    attempts = record.attempts
    queue = load = ranking = 0.0
    for attempt in attempts:
        queue += attempt.queue_seconds
        load += attempt.load_seconds
        ranking += attempt.ranking_seconds or 0
    where_they_apply = {
        "error": record.error,
        "caller": record.caller,
        "tool": attempts[-1].tool if attempts else "",
        "queue_ms": round(queue * 1000),
        "load_ms": round(load * 1000),
        "ranking_ms": round(ranking * 1000),
        "first_token_ms": round((record.first_token_seconds or 0) * 1000),
        "attempts": ",".join(map(_describe, attempts)) if len(attempts) > 1 else "",
    }
    log_request(
        log,
        f"{record.method} {record.path[:200]}",
        request_id=record.request_id,
        model=record.model,
        node=record.node,
        status=record.status,
        ms=round(record.seconds * 1000),
        **{name: value for name, value in where_they_apply.items() if value},
    )


def _describe(attempt: Attempt) -> str:
    return f"{attempt.node}/{attempt.error}" if attempt.error else attempt.node
