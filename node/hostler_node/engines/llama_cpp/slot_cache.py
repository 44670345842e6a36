"""Gives each request its slot of a llama-server, and moves conversations between slots and files."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hostler_common.apis import openai
from hostler_common.apis.base import JSON, Task
from hostler_common.apis.prefixes import BLOCK_BYTES
from hostler_common.errors import RequestError
from hostler_common.tasks import Tasks, in_thread_if_large
from hostler_node.engines.endpoint import HEALTH_BYTES, Endpoint
from hostler_node.engines.prompt_caches import NO_USE, UNCACHED, CacheRequest, CacheUse, PromptCache
from hostler_node.engines.slots import SlotLayout
from hostler_node.prompt_cache.cached import Cached, Costs, Prompt
from hostler_node.prompt_cache.files import ConversationFiles
from hostler_node.prompt_cache.index import SavedConversation
from hostler_node.prompt_cache.slots import Plan, Slot, SlotTable
from hostler_node.system.digest import digest

log = logging.getLogger("hostler.node")

IDLE_SECONDS = 2  # After so long with no request, the conversation that would next lose its slot is saved.
ARRIVAL_SECONDS = 2  # A request has been tokenized and has reached its slot by then.
MIN_SAVE_SECONDS = 0.25
MAX_STOP_SECONDS = 30
# A longer prompt has its slot erased, which takes a call. It then keeps its progress if it is sent again.
MAX_UNCACHED_TOKENS = 1024

_TIMINGS = re.compile(
    rb'"cache_n": ?(\d{1,9}), ?"prompt_n": ?(\d{1,9}), ?(?:"prompt_ms": ?(\d{1,12}))?[^{}]*?'
    rb'"predicted_n": ?(\d{1,9})'
)


class _Timings(msgspec.Struct):
    save_ms: float = 0


class _Outcome(msgspec.Struct):
    n_saved: int = 0
    n_written: int = 0
    n_restored: int = 0
    timings: _Timings = msgspec.field(default_factory=_Timings)


class _SlotUse(CacheUse):
    def __init__(self, cache: "SlotCache", request: CacheRequest) -> None:
        self.request = request
        self.prompt: Prompt | None = None
        self.slot: Slot | None = None  # It is set once the slot is ready for the request.
        self.is_restored_turn = False
        self.has_ended = False
        self.before_last = self.last = b""
        self._cache = cache

    async def prepare(self) -> Mapping[str, Any]:
        self.prompt = await in_thread_if_large(partial(_prompt_of, self.request), len(self.request.body))
        return await self._cache.assign(self)

    def note_reply(self, data: bytes) -> None:
        if data:
            self.before_last, self.last = self.last, data

    def end(self) -> None:
        self.has_ended = True
        self._cache.release(self)


class SlotCache(PromptCache):
    """Owns one llama-server's slots. No request is given tokens that were cached for another scope.

    Slots are prepared one at a time, as the engine does that anyway, and so a request never looks for a
    conversation that is on its way to a file. A failed save or restore only loses that conversation.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        layout: SlotLayout,
        files: ConversationFiles,
        folder: Path | None,
        backend: str,
        costs: Costs,
        *,
        embeds: bool,
    ) -> None:
        """`backend` is as in SavedConversation. With `embeds`, embeddings run in these slots too."""
        self._endpoint = endpoint
        self._files = files
        self._folder = folder
        self._backend = backend
        self._costs = costs
        self._embeds = embeds
        self._table = SlotTable(layout.slots, layout.shared_context, costs, can_save=folder is not None)
        self._preparing = asyncio.Lock()
        self._tasks = Tasks()
        self._idle_timer: asyncio.TimerHandle | None = None

    def use(self, request: CacheRequest) -> CacheUse:
        return _SlotUse(self, request) if request.route.task is Task.COMPLETION or self._embeds else NO_USE

    async def assign(self, use: _SlotUse) -> Mapping[str, Any]:
        """Returns the request's fields. A call to the engine runs to its end even if the request leaves."""
        if not self._preparing.locked():
            plan = self._plan(use)
            if plan and not (plan.save or plan.erase or plan.restore or self._must_erase(use, plan)):
                return self._occupy(use, plan)
        return await asyncio.shield(self._tasks.spawn(self._prepare(use)))

    def release(self, use: _SlotUse) -> None:
        slot, use.slot, prompt = use.slot, None, use.prompt
        if slot is None or prompt is None:
            return
        sent_at, slot.used_at, slot.is_busy = slot.used_at, time.monotonic(), False
        cached = Cached(prompt, slot.tokens, slot.tokens)
        if timings := _TIMINGS.findall(use.before_last[-4096:] + use.last[-4096:]):
            reused, read, milliseconds, generated = (int(number or 0) for number in timings[-1])
            self._learn(use, prompt, reused, read, milliseconds / 1000)
            cached = Cached(prompt, reused + read, reused + read + generated)
            if not reused:  # Nothing is left of what was there.
                slot.scope = prompt.scope
        elif not use.last:
            slot.unanswered_since = sent_at
        slot.tokens, slot.cached = cached.tokens, cached if slot.scope == prompt.scope else None
        self._save_when_idle()

    async def save(self) -> None:
        """Gives each save only as long as reading its conversation again would take."""
        self._stop_timer()
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_STOP_SECONDS) as deadline:
                last_moment = deadline.when() or 0

                def allow(seconds: float) -> None:
                    until = asyncio.get_running_loop().time() + max(seconds, MIN_SAVE_SECONDS)
                    deadline.reschedule(min(until, last_moment))

                allow(self._costs.seconds_to_read(max(slot.tokens for slot in self._table.slots)))
                async with self._preparing:
                    for slot in reversed(self._table.idle):
                        if self._table.is_worth_saving(slot, time.monotonic()):
                            allow(self._costs.seconds_to_read(slot.tokens))
                            await self._save(slot)

    async def close(self) -> None:
        self._stop_timer()
        await self._tasks.close()

    def _plan(self, use: _SlotUse) -> Plan | None:
        if use.prompt is None:
            return None
        file = self._files.index.best_for(self._backend, use.prompt)
        return self._table.plan(use.prompt, use.request.expected_tokens, file, time.monotonic())

    def _must_erase(self, use: _SlotUse, plan: Plan) -> bool:
        """A restore is not trusted to remove another scope's tokens."""
        slot, is_long = plan.slot, plan.tokens > MAX_UNCACHED_TOKENS
        is_foreign = use.prompt is not None and not slot.is_empty and slot.scope != use.prompt.scope
        return is_foreign and self._folder is not None and (is_long or plan.restore is not None)

    async def _prepare(self, use: _SlotUse) -> Mapping[str, Any]:
        async with self._preparing:
            if use.has_ended:
                return {}
            if plan := self._plan(use):
                await self._carry_out(use, plan)
            else:
                await self._save_all_but(use.request.owner)
            return {} if use.has_ended else self._occupy(use, plan)

    async def _carry_out(self, use: _SlotUse, plan: Plan) -> None:
        if plan.restore:
            plan.restore.used_at = time.monotonic()  # The saves must not take its room.
        for slot in plan.save:
            await self._save(slot)
        for slot in plan.erase:
            await self._erase(slot)
        if self._must_erase(use, plan):
            # A request that was just given up may yet reach the slot, and fill it again.
            await asyncio.sleep(plan.slot.unanswered_since + ARRIVAL_SECONDS - time.monotonic())
            await self._erase(plan.slot)
        if plan.restore and not self._must_erase(use, plan) and not use.has_ended:
            await self._restore(use, plan.slot, plan.restore)

    async def _save_all_but(self, scope: str) -> None:
        for slot in self._table.idle:
            if slot.scope != scope and self._table.is_worth_saving(slot, time.monotonic()):
                await self._save(slot)

    def _occupy(self, use: _SlotUse, plan: Plan | None) -> Mapping[str, Any]:
        if plan is None or use.prompt is None:
            self._distrust_all_but(use.request.owner)
            return UNCACHED
        self._stop_timer()
        use.slot = slot = plan.slot
        may_reuse = slot.is_empty or slot.scope == use.prompt.scope
        slot.scope, slot.used_at = use.prompt.scope if may_reuse else None, time.monotonic()
        slot.is_busy, slot.is_empty, slot.is_saved, slot.tokens = True, False, False, plan.tokens
        return {"id_slot": slot.number, **({} if may_reuse else UNCACHED)}

    def _distrust_all_but(self, scope: str) -> None:
        """Notes that the engine is about to choose slots by itself, for a request of that scope."""
        for slot in self._table.slots:
            if slot.scope != scope or slot.is_empty:
                slot.is_empty, slot.scope, slot.cached = False, None, None

    def _learn(self, use: _SlotUse, prompt: Prompt, reused: int, read: int, seconds: float) -> None:
        costs = self._costs
        costs.note_read(read, seconds)
        if prompt.prefixes.size > BLOCK_BYTES:
            costs.tokens_per_byte = min((reused + read) / prompt.prefixes.size, 1)
        if not use.is_restored_turn:
            return
        if reused:
            del costs.ignored_restores[prompt.owner]
        elif prompt.scope == prompt.owner and b'"cache_prompt"' not in use.request.body:
            costs.ignored_restores[prompt.owner] += 1
            if costs.ignores_restores(prompt.owner):
                log.warning("llama-server reads a key's restored conversations again, so it is given no more")

    async def _save(self, slot: Slot) -> None:
        cached, costs, began = slot.cached, self._costs, time.monotonic()
        if cached is None or self._folder is None:
            return
        file = await self._files.reserve(self._backend, self._folder, cached, costs.file_size(cached.tokens))
        if file is None:
            return
        try:
            outcome = await self._call(slot, "save", file.path.name)
        except asyncio.CancelledError:
            costs.note_written(0, time.monotonic() - began, began)
            await self._files.discard(file)
            raise
        if outcome is None or outcome.n_saved <= 0 or slot.cached is not cached:
            await self._files.discard(file)
            return
        costs.note_saved(outcome.n_saved, outcome.n_written)
        costs.note_written(outcome.n_written, outcome.timings.save_ms / 1000, began)
        slot.is_saved = await self._files.keep(file, outcome.n_written)

    async def _erase(self, slot: Slot) -> None:
        if self._folder is not None and await self._call(slot, "erase") is not None:
            slot.clear()

    async def _restore(self, use: _SlotUse, slot: Slot, file: SavedConversation) -> None:
        assert use.prompt is not None
        outcome = await self._call(slot, "restore", file.path.name)
        slot.is_empty, slot.scope, slot.used_at = False, use.prompt.scope, file.used_at
        if outcome is None or outcome.n_restored <= 0:
            slot.cached, slot.tokens = None, 0
            await self._files.discard(file)
            return
        slot.cached, slot.tokens, slot.is_saved = file.cached, outcome.n_restored, True
        use.is_restored_turn = file.cached.is_continued_by(use.prompt)
        file.was_restored |= use.is_restored_turn

    async def _call(self, slot: Slot, action: str, filename: str = "") -> _Outcome | None:
        """Returns None if it fails."""
        body = msgspec.json.encode({"filename": filename})
        with suppress(RequestError, ValueError, RecursionError):
            path = f"/slots/{slot.number}?action={action}"
            status, reply = await self._endpoint.fetch("POST", path, body, HEALTH_BYTES)
            if status == 200:
                return msgspec.json.decode(reply, type=_Outcome)
            log.warning(
                "llama-server answered a conversation's %s with %d, so it is read again", action, status
            )
        return None

    def _save_when_idle(self) -> None:
        """Saves ahead, while no stream can be held up. With one slot, that would write a file every turn."""
        slots = self._table.slots
        if self._folder and len(slots) > 1 and not any(slot.is_busy or slot.is_empty for slot in slots):
            self._stop_timer()
            self._idle_timer = asyncio.get_running_loop().call_later(
                IDLE_SECONDS, lambda: self._tasks.spawn(self._save_least_missed())
            )

    async def _save_least_missed(self) -> None:
        async with self._preparing:
            idle = self._table.idle
            if len(idle) == len(self._table.slots) and self._table.is_worth_saving(idle[0], time.monotonic()):
                await self._save(idle[0])

    def _stop_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer = None


def _prompt_of(request: CacheRequest) -> Prompt | None:
    """Returns None for a request whose slots the engine chooses by itself."""
    fields = openai.API.read_request(request.route, request.body, JSON)
    has_choices = any(bytes(count) not in (b"", b"1", b"null") for count in (fields.n, fields.n_cmpl))
    if request.route.task is not Task.COMPLETION or has_choices or _has_several_prompts(fields.prompt):
        return None
    scope = request.owner
    if fields.cache_salt or fields.lora:
        scope = digest([scope, bytes(fields.cache_salt).hex(), bytes(fields.lora).hex()])
    return Prompt(request.owner, scope, openai.API.prefixes(fields, scope))


def _has_several_prompts(prompt: msgspec.Raw) -> bool:
    """A list that has a number in it is one prompt, of tokens."""
    if not re.match(rb'\[\s*["\[{]', memoryview(prompt)):
        return False
    return len(msgspec.json.decode(prompt, type=list[msgspec.Raw])) > 1
