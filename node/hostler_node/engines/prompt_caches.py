"""How a backend keeps one owner's cached prompts from another. The engines' own ways build on this."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from hostler_common.apis import openai
from hostler_common.apis.base import JSON, ApiRoute, Task
from hostler_node.system.digest import digest

log = logging.getLogger("hostler.node")

UNCACHED = {"cache_prompt": False}  # With this, llama-server reads the whole prompt.


class CacheRequest(NamedTuple):
    route: ApiRoute
    body: bytes
    owner: str  # It is empty if the model's cache is shared.
    expected_tokens: int  # It is 0 if the request has claimed no part of a shared context.


class CacheUse:
    """One request's use of the cache. Its lease owns it, and calls `end` whatever happens."""

    async def prepare(self) -> Mapping[str, Any]:
        """Returns the fields to set in the request, once it may be sent."""
        return {}

    def note_reply(self, data: bytes) -> None:
        """Is shown each piece of the engine's reply."""

    def end(self) -> None:
        pass


NO_USE = CacheUse()


class PromptCache:
    """The cache of an engine that gives us no say in it."""

    has_several_owners = False  # The model's next launch is told of this.

    @property
    def needs_restart(self) -> bool:
        """Whether the backend must be started again, before any request that `use` has seen is sent."""
        return False

    def use(self, request: CacheRequest) -> CacheUse:
        return NO_USE

    async def save(self) -> None:
        """Keeps what is worth keeping, as the backend is about to stop."""

    async def close(self) -> None:
        pass


class _WithFields(CacheUse):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    async def prepare(self) -> Mapping[str, Any]:
        return self._fields


class SaltedCache(PromptCache):
    """The cache of an engine that keeps prompts apart by their `cache_salt`."""

    def use(self, request: CacheRequest) -> CacheUse:
        if not request.owner:
            return NO_USE
        has_own = b'"cache_salt"' in request.body  # A client may keep its own users apart in the same way.
        own = openai.API.read_request(request.route, request.body, JSON).cache_salt if has_own else b""
        return _WithFields({"cache_salt": digest([request.owner, bytes(own).hex()])})


class SingleOwnerCache(PromptCache):
    """The cache of a server that gives any prompt the best match in it, and so can serve only one owner."""

    def __init__(self, model: str, *, is_mixed: bool = False) -> None:
        self.has_several_owners = self._is_mixed = is_mixed
        self._model = model
        self._last_owner: str | None = None

    def use(self, request: CacheRequest) -> CacheUse:
        if request.route.task is not Task.COMPLETION:
            return NO_USE
        self._is_mixed |= self._last_owner not in (None, request.owner)
        self._last_owner = request.owner
        had_several_owners = self.has_several_owners
        self.has_several_owners = self._is_mixed and bool(request.owner)
        if self.has_several_owners and not had_several_owners:
            log.warning(
                "%s has a second owner now, and its server cannot keep their caches apart, so it reads "
                "every prompt whole; use `engine: llama.cpp`, or set `share_cache: true`",
                self._model,
            )
        return _WithFields(UNCACHED) if self.has_several_owners else NO_USE
