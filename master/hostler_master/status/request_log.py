"""Writes a finished request's record as one line of the log."""

import logging

from hostler_common.logs import log_request
from hostler_master.routing.record import Attempt, RequestRecord

log = logging.getLogger("hostler.master")


def log_record(record: RequestRecord) -> None:
    fields: dict[str, object] = {
        "request_id": record.request_id,
        "model": record.model,
        "node": record.node,
        "status": record.status,
        "ms": round(record.seconds * 1000),
    }
    if record.error:
        fields["error"], fields["error_message"] = record.error, record.message
    if record.caller:
        fields["caller"] = record.caller
    if record.key_name not in ("", record.caller):
        fields["key"] = record.key_name
    if record.prompt_tokens or record.completion_tokens:
        fields["prompt_tokens"], fields["completion_tokens"] = record.prompt_tokens, record.completion_tokens
        if record.tokens_are_estimated:
            fields["tokens_estimated"] = True
    (queue, load), ranking = record.waits(), 0.0
    for attempt in record.attempts:
        ranking += attempt.ranking_seconds or 0
    if record.operation != "infer" and (tool := record.tool):
        fields["tool"] = tool
    if queue or load:
        fields["queue_ms"], fields["load_ms"] = round(queue * 1000), round(load * 1000)
    if ranking:
        fields["ranking_ms"] = round(ranking * 1000)
    if record.first_token_seconds is not None:
        fields["first_token_ms"] = round(record.first_token_seconds * 1000)
    if len(record.attempts) > 1:
        fields["attempts"] = ",".join(map(_describe, record.attempts))
    log_request(log, f"{record.method} {record.path}", fields)


def _describe(attempt: Attempt) -> str:
    return f"{attempt.node}/{attempt.error}" if attempt.error else attempt.node
