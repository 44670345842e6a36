"""Gives a request the history that its `previous_response_id` names, and stores the response to it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Response

from hostler_common import exact_json
from hostler_common.apis import responses
from hostler_common.apis.base import JSON, RequestFields
from hostler_common.errors import BadRequest, NotFound, PreviousResponseNotFound, TooLarge
from hostler_common.tasks import in_thread_if_large
from hostler_master.accounts.stored_responses import Previous, StoredResponses
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.http.request import HttpRequest
from hostler_master.store.responses import KEPT_DAYS

_LAST_EVENT = re.compile(rb'"type": ?"response\.(completed|incomplete)"')
_WHY_MISSING = (
    f"a response is kept for its own key alone, unless `store` was false, and for up to {KEPT_DAYS} days"
)


class _Event(msgspec.Struct):
    response: msgspec.Raw


class _Response(msgspec.Struct):
    id: str
    output: list[msgspec.Raw]


@dataclass
class Turn:
    """One request's part in a stored conversation."""

    stored: StoredResponses
    owner: str
    own_input: msgspec.Raw
    previous: Previous | None = None

    @classmethod
    async def begin(cls, stored: StoredResponses, owner: str, fields: RequestFields) -> "Turn":
        """Raises PreviousResponseNotFound."""
        turn = cls(stored, owner, fields.input)
        try:
            response_id = msgspec.json.decode(fields.previous_response_id or b"null", type=str | None)
        except ValueError:
            raise BadRequest("previous_response_id must be a string") from None
        if response_id:
            turn.previous = await stored.find(owner, response_id)
            if turn.previous is None:
                raise _not_found(response_id)
        return turn

    async def with_history(self, http: HttpRequest, body: bytes, limit: int) -> bytes:
        """Returns the request with the earlier items before its own."""
        assert self.previous is not None
        size = self.previous.link.history_size + len(body)
        if size > limit:
            raise TooLarge(
                f"the conversation is over limits.max_inference_body_mb ({limit} bytes); begin another"
            )
        http.hold(size)
        if (earlier := await self.stored.history(self.owner, self.previous)) is None:
            raise _not_found(self.previous.response_id)
        return await in_thread_if_large(partial(self._joined, body, earlier), size)

    async def keep_body(self, response: bytes | msgspec.Raw) -> None:
        with suppress(ValueError, RecursionError):  # A server's own reply may be anything.
            parts = msgspec.json.decode(response, type=_Response)
            items = await in_thread_if_large(self._own_items, len(self.own_input))
            await self.stored.save(
                self.owner, parts.id, self.previous, items + parts.output, msgspec.Raw(response)
            )

    async def keep_if_last(self, lines: bytes) -> None:
        """Stores the response before the client has its last event, as another master may be asked next."""
        if found := list(_LAST_EVENT.finditer(lines)):
            line = lines[lines.rfind(b"\n", 0, found[-1].start()) + 1 :].partition(b"\n")[0]
            with suppress(ValueError, RecursionError):
                await self.keep_body(msgspec.json.decode(line.removeprefix(b"data:"), type=_Event).response)

    def _own_items(self) -> list[msgspec.Raw]:
        kind = exact_json.first_byte(self.own_input)
        if kind == b'"':
            return [msgspec.Raw(msgspec.json.encode({"role": "user", "content": self.own_input}))]
        if kind not in b"[n":
            raise BadRequest("input must be a text, or a list of items")
        return msgspec.json.decode(self.own_input, type=list[msgspec.Raw]) if kind == b"[" else []

    def _joined(self, body: bytes, earlier: list[msgspec.Raw]) -> bytes:
        try:
            return msgspec.json.encode({**exact_json.members(body), "input": earlier + self._own_items()})
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"the body must be a JSON object: {error}") from None


def stored_response_routes(stored: StoredResponses) -> APIRouter:
    routes = APIRouter(tags=["responses"])

    @routes.get(responses.STORED)
    async def get_response(response_id: str, caller: CallerOf, stream: bool = False) -> Response:
        """Give a stored response again."""
        if stream:
            raise BadRequest("stream is not supported for a stored response; leave it out")
        if (response := await stored.read(caller.owner, response_id)) is None:
            raise NotFound(f"there is no such response; {_WHY_MISSING}")
        return Response(response, media_type=JSON)

    @routes.delete(responses.STORED)
    async def delete_response(response_id: str, caller: CallerOf) -> dict[str, Any]:
        """Delete a stored response. No request can then go on from it, or from a later one."""
        if not await stored.delete(caller.owner, response_id):
            raise NotFound(f"there is no such response; {_WHY_MISSING}")
        return {"id": response_id, "object": "response", "deleted": True}

    return routes


def _not_found(response_id: str) -> PreviousResponseNotFound:
    """The ID opens the conversation, so it goes in the quote, which reaches no log."""
    message = f"previous_response_id was not found, or one before it; {_WHY_MISSING}"
    return PreviousResponseNotFound(message, quote=response_id[:200])
