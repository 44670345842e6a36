"""Sends the cluster's own requests to its models, and counts them as a client's are."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from hostler_common.apis import ollama, openai
from hostler_common.apis.base import ApiRoute
from hostler_common.apis.token_meter import BodyMeter
from hostler_common.errors import RequestError
from hostler_common.rpc import route_pb2
from hostler_common.rpc.calls import MAX_CALL_BYTES, Answer
from hostler_master.accounts.caller import Caller
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.dispatch import BACKEND_STATUS, Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.record import CLIENT_LEFT, RequestRecord, message_of
from hostler_master.store.keys import Permissions


def _own_caller(name: str, priority: str) -> Caller:
    """No key or person can have a name in brackets, so its usage and its prompt cache stay apart."""
    return Caller(f"({name})", Permissions(allow=("inference",), priority=priority), owner=f"({name})")


_FOR_EXAMPLES = _own_caller("examples", "low")
_FOR_TOOLS = _own_caller("ranking", "low")
_FOR_QUESTIONS = _own_caller("ranking", "normal")


@dataclass
class ModelCalls:
    """None of these requests evicts a model. Each raises RequestError."""

    aliases: Aliases
    dispatcher: Dispatcher
    report: Callable[[RequestRecord], None]

    async def chat(self, model: str, body: bytes) -> Answer:
        return await self._send(_FOR_EXAMPLES, openai.CHAT, model, body, may_load=True)

    async def embed(self, model: str, body: bytes, *, is_question: bool) -> Answer:
        """Uses Ollama's route, which cuts a long text to fit on every engine. A question loads nothing."""
        caller = _FOR_QUESTIONS if is_question else _FOR_TOOLS
        return await self._send(caller, ollama.EMBED, model, body, may_load=not is_question)

    async def _send(
        self, caller: Caller, route: ApiRoute, model: str, body: bytes, *, may_load: bool
    ) -> Answer:
        record = RequestRecord(secrets.token_hex(8), "POST", route.path, time.monotonic(), caller.name)
        infer = route_pb2.Infer(path=route.path, names_model=True, owner=caller.owner)
        request = route_pb2.Request(public_id=model, infer=infer, evicts_nothing=True)
        # An alias's other models would give vectors that cannot be compared.
        job = Job(record, request, body, caller, name=self.aliases.first(model, caller))
        job.may_evict, job.may_load = False, may_load
        try:
            return await self._answer(job, route, body)
        except RequestError as error:
            record.status, record.error, record.message = error.status, error.code, message_of(error)
            raise
        except asyncio.CancelledError:
            record.status = CLIENT_LEFT
            raise
        finally:
            record.seconds, record.ended_at = time.monotonic() - record.began, time.time()
            if record.jobs:  # Nodes ask again and again for a model that is away, which their status shows.
                self.report(record)

    async def _answer(self, job: Job, route: ApiRoute, body: bytes) -> Answer:
        node_request, reply = await self.dispatcher.send(job)
        with node_request:
            data = await node_request.read_all(MAX_CALL_BYTES)
        record, report = job.record, node_request.replica.report
        record.status = reply.status
        if reply.status >= 400:
            record.error, record.message = BACKEND_STATUS, f"the backend answered {reply.status}"
            return route_pb2.Reply(status=reply.status), b""  # Its body may quote a question.
        meter = BodyMeter(route.usage)
        meter.feed(data, end=True)
        tokens = node_request.attempt.spent or meter.tokens(body)
        record.prompt_tokens, record.completion_tokens, record.tokens_are_estimated = tokens
        version = " ".join((report.identity, report.version, report.settings))
        return route_pb2.Reply(status=200, model_version=version), data
