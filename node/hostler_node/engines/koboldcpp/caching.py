"""Keeps one owner's cached prompt from another in KoboldCpp, which has neither salts nor slots to name."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from hostler_common.apis import koboldai
from hostler_common.apis.base import Task
from hostler_common.spec.flags import Flags
from hostler_common.spec.gguf import header_of
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.engines.endpoint import HEALTH_BYTES, Endpoint
from hostler_node.engines.prompt_caches import NO_USE, CacheRequest, CacheUse, PromptCache, SingleOwnerCache

NO_CACHE_FLAG = "--nofastforward"

# KoboldCpp takes an empty prompt as a special case, and keeps its cache for it.
_FILLER = msgspec.json.encode({"prompt": ".", "max_length": 1})
_RECURRENT_KEYS = ("ssm.conv_kernel", "wkv.head_size", "shortconv.l_cache")


def can_be_overwritten(spec: EngineSpec, flags: Flags, slots: int) -> bool:
    """Returns whether one request is sure to replace all that is cached. It blocks.

    SmartCache keeps earlier prompts too, and KoboldCpp turns it on by itself for recurrent layers. With
    several slots, another owner's request could run between the filler and the request that it was for.
    """
    header = header_of(spec.weights.model)
    may_be_recurrent = header is None or any(header.get(key) for key in _RECURRENT_KEYS)
    has_smart_cache = spec.options.passthrough.get("smartcache") or flags.has("--smartcache")
    return slots == 1 and not (may_be_recurrent or has_smart_cache)


@dataclass
class _AfterFiller(CacheUse):
    send_filler: Callable[[], Awaitable[None]]

    async def prepare(self) -> Mapping[str, Any]:
        await self.send_filler()
        return {}


class OverwrittenCache(PromptCache):
    """The cache of a KoboldCpp that keeps only its last prompt. A filler replaces that between two owners."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._owner: str | None = None  # It is None while nobody's prompt is cached.

    def use(self, request: CacheRequest) -> CacheUse:
        if request.route.task is not Task.COMPLETION:
            return NO_USE
        if self._owner not in (None, request.owner):
            return _AfterFiller(partial(self._pass_to, request.owner))
        self._owner = request.owner
        return NO_USE

    async def _pass_to(self, owner: str) -> None:
        status, reply = await self._endpoint.fetch("POST", koboldai.GENERATE.path, _FILLER, HEALTH_BYTES)
        if status != 200 or b'"results"' not in reply:
            raise self._endpoint.unexpected(status, reply)
        self._owner = owner


class RestartedCache(SingleOwnerCache):
    """The cache of any other KoboldCpp. No field of a request turns it off, so a restart has to."""

    def __init__(self, model: str, *, is_off: bool) -> None:
        super().__init__(model, is_mixed=is_off)
        self._is_off = is_off

    @property
    def needs_restart(self) -> bool:
        return self.has_several_owners != self._is_off

    def use(self, request: CacheRequest) -> CacheUse:
        super().use(request)
        return NO_USE
