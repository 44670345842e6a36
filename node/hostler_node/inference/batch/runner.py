"""Runs a batch's parts, each as a request of its own, so that other keys get their turns in between."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial

from hostler_common.apis.base import SSE, Api
from hostler_common.apis.token_estimate import estimate_tokens
from hostler_common.apis.token_meter import Meter, Tokens, meter_for
from hostler_common.errors import reply_too_large
from hostler_common.rpc.route_pb2 import Reply
from hostler_common.sizes import MB
from hostler_common.tasks import in_thread_if_large
from hostler_node.inference.batch.merge import Merger, malformed
from hostler_node.inference.batch.split import Batch, Part
from hostler_node.inference.relay import Relay, Translator
from hostler_node.wire.exchange import Exchange

INPUTS_AT_ONCE = 64  # for an engine whose slots are unknown
COPIED_BYTES = 4 * MB  # The parts that run at once copy no more of the body than this.


async def answer_in_parts(relay: Relay, translators: Mapping[Api, Translator]) -> bool:
    """Answers a request that has more work than one part. Returns False for any other."""
    form, runner, model = relay.route.batch, relay.runner, relay.model
    assert form is not None
    split = partial(Batch, form, relay.exchange.body)
    if len(batch := await in_thread_if_large(partial(split, splits_choices=True), relay.size)) == 1:
        return False
    relay.check_task()
    if runner.slots_of(model) is None and runner.ready_backend(model.backend) is None:
        (await relay.acquire(takes_slot=False)).release()  # Once it is loaded, it may tell its slots.
    slots = runner.slots_of(model) if relay.engine.takes_slot(model.backend, relay.route) else None
    if slots is None and form.has_choices:
        batch = await in_thread_if_large(partial(split, splits_choices=False), relay.size)
        if len(batch) == 1:
            return False
    # One more than the slots waits in the queue, so that the model is never taken for idle.
    width = slots + 1 if slots else INPUTS_AT_ONCE // form.per_part
    width = min(width, relay.infer.concurrency or width, COPIED_BYTES // batch.shared_bytes or 1)
    await _BatchRun(relay, translators, batch).answer(width)
    return True


class _Refused(Exception):
    """Ends the batch with what the engine has said about one part."""

    def __init__(self, reply: Reply, body: bytes) -> None:
        self.reply = reply
        self.body = body


class _BatchRun:
    """Owns the tasks that run the parts. The first failure ends them all, and is the batch's."""

    def __init__(self, relay: Relay, translators: Mapping[Api, Translator], batch: Batch) -> None:
        self.relay = relay
        self._exchange = relay.exchange
        self._translators = translators
        self._batch = batch
        self._merger = Merger(
            relay.route, batch.form, keeps_running_usage=not relay.infer.may_add_running_usage
        )
        self._unstarted = len(batch)
        self._head: Reply | None = None
        self._held = 0
        self._spent = Tokens()
        self._estimates = 0  # the parts whose tokens are not the engine's own count
        self._sending = asyncio.Lock()

    async def answer(self, width: int) -> None:
        backlog, name, parts = self.relay.runner.backlog, self.relay.model.name, iter(self._batch)
        self._exchange.report_spent(self._spent)
        backlog[name] += self._unstarted
        workers = [asyncio.create_task(self._work(parts)) for _ in range(min(width, self._unstarted))]
        try:
            try:
                await asyncio.gather(*workers)
            finally:
                backlog[name] -= self._unstarted
                self._unstarted = 0
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
            await self._finish()
        except _Refused as refusal:
            await self._refuse(refusal)
        except ValueError as error:
            raise malformed() from error

    def add_spent(self, before: Tokens, after: Tokens) -> None:
        self._estimates += after.is_estimate - before.is_estimate
        self._spent = Tokens(
            self._spent.prompt + after.prompt - before.prompt,
            self._spent.completion + after.completion - before.completion,
            self._estimates > 0,
        )
        self._exchange.report_spent(self._spent)

    async def take(self, part: Part, reply: Reply, data: bytes, *, end: bool) -> None:
        """Takes a part's whole body, or some lines of its stream."""
        is_stream = reply.content_type.startswith(SSE)
        if reply.status != 200 or (is_stream and self.relay.api.has_failure(data)):
            raise _Refused(reply, data)
        self._head = self._head or reply
        if is_stream:
            if events := self._merger.events(part, data):
                await self._send(events)
            if end:
                self._merger.end_stream(part)
            return
        self._held += len(data)
        if self._held > self.relay.limit:
            raise reply_too_large("the batch's reply", self.relay.limit)
        self._merger.add_body(part, data)

    async def _work(self, parts: Iterator[Part]) -> None:
        relay = self.relay
        for part in parts:
            self._unstarted -= 1
            relay.runner.backlog[relay.model.name] -= 1
            exchange = _PartExchange(self, part)
            if part.first_index == 0:
                exchange.trailer = self._exchange.trailer  # The first part's wait is the request's.
            await Relay(exchange, relay.model, relay.runner, relay.limit, relay.media_hosts).answer(
                self._translators
            )

    async def _finish(self) -> None:
        assert self._head is not None
        if self._head.content_type.startswith(SSE):
            last = self._merger.last_events(with_usage=not self.relay.infer.may_ask_for_usage)
        else:
            merge = partial(self._merger.body, self._batch.whole_number("top_n"))
            last = await in_thread_if_large(merge, self._held)
        await self._send(last, end=True)

    async def _refuse(self, refusal: _Refused) -> None:
        body = refusal.body
        if not self._exchange.status:
            self._head = refusal.reply
        elif not refusal.reply.content_type.startswith(SSE):
            body = self.relay.api.error_event(body, is_sse=True)
        await self._send(body, end=True)

    async def _send(self, data: bytes, *, end: bool = False) -> None:
        async with self._sending:
            await self._exchange.send(data, None if self._exchange.status else self._head, end=end)


class _PartExchange(Exchange):
    """Meters one part's reply as the master would, and hands it to the batch."""

    def __init__(self, run: _BatchRun, part: Part) -> None:
        super().__init__(run.relay.request, part.body)
        self._run = run
        self._part = part
        self._reply = Reply()
        self._meter: Meter | None = None
        self._spent = Tokens()
        self.report_spent(None)

    async def send(self, data: bytes, reply: Reply | None = None, *, end: bool = False) -> None:
        if reply is not None:
            usage = self._run.relay.route.usage if reply.status == 200 else None
            self._meter = meter_for(usage, reply.content_type, reply.running_counts, hides_usage=False)
            self._reply, reply.running_counts = reply, ""
        assert self._meter is not None
        data = self._meter.feed(data, end=end)
        self.report_spent(self._meter.tokens(self._part.body))
        await self._run.take(self._part, self._reply, data, end=end)

    def report_spent(self, tokens: Tokens | None) -> None:
        tokens = tokens or Tokens(estimate_tokens(self._part.body), is_estimate=True)
        if self._part.repeats_prompt:
            tokens = tokens._replace(prompt=0)
        self._run.add_spent(self._spent, tokens)
        self._spent = tokens
