"""Keeps each owner's responses in the store, so that any master can go on from one.

A row is found by a hash of its owner and the response's ID, and encrypted under another. The store never
has the ID itself, so nobody can read a conversation from the store alone.
"""

import asyncio
import base64
import hmac
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import sqlalchemy as sql
from cryptography.fernet import Fernet

from hostler_common.errors import StoreError, Unavailable
from hostler_common.tasks import KeyedSemaphore
from hostler_master.store import responses
from hostler_master.store.client import MAX_SECONDS, StoreClient
from hostler_master.store.responses import Link
from hostler_master.store.store import Store

log = logging.getLogger("hostler.master")

T = TypeVar("T")


class Previous(NamedTuple):
    """The response that a request goes on from."""

    response_id: str
    link: Link


class _Turn(msgspec.Struct):
    previous_response_id: str
    items: list[msgspec.Raw]  # The request's own input, and then the output.


class StoredResponses:
    """Each method raises Unavailable while the store is down, except `save`."""

    def __init__(self, store: Store, store_error: Callable[[], str]) -> None:
        self._store_error = store_error
        self._store = StoreClient(store, "")
        self._turns = KeyedSemaphore(1)  # so that no owner can take all the threads

    async def find(self, owner: str, response_id: str) -> Previous | None:
        link = await self._run(owner, partial(responses.find, row_id=_row_id(owner, response_id)))
        return link and Previous(response_id, link)

    async def history(self, owner: str, last: Previous) -> list[msgspec.Raw] | None:
        """Returns the items of a conversation so far, or None if a part of it has been deleted."""

        def read(connection: sql.Connection) -> list[msgspec.Raw] | None:
            stored, response_id, turns = responses.turns_up_to(connection, last.link.id), last.response_id, []
            while response_id:
                if (encrypted := stored.pop(_row_id(owner, response_id), None)) is None:
                    return None
                turns.append(msgspec.json.decode(_cipher(owner, response_id).decrypt(encrypted), type=_Turn))
                response_id = turns[-1].previous_response_id
            return [item for turn in reversed(turns) for item in turn.items]

        return await self._run(owner, read)

    async def save(
        self,
        owner: str,
        response_id: str,
        previous: Previous | None,
        items: list[msgspec.Raw],
        response: msgspec.Raw,
    ) -> None:
        """If the store fails, the client still gets its reply, and a request that names it is refused."""
        row_id, cipher = _row_id(owner, response_id), _cipher(owner, response_id)
        earlier_id, earlier = previous or ("", Link("", row_id, 0))

        def add(connection: sql.Connection) -> None:
            turn = msgspec.json.encode(_Turn(earlier_id, items))
            link = Link(row_id, earlier.conversation, earlier.history_size + len(turn))
            encrypted_turn, encrypted = (cipher.encrypt(bytes(each)).decode() for each in (turn, response))
            responses.add(connection, link, owner, earlier.id, encrypted_turn, encrypted, time.time())

        try:
            await self._run(owner, add)
        except Unavailable as error:
            log.warning("a response was not stored: %s", error.__cause__ or "the store is down")

    async def read(self, owner: str, response_id: str) -> bytes | None:
        def read(connection: sql.Connection) -> bytes | None:
            encrypted = responses.read_response(connection, _row_id(owner, response_id))
            return _cipher(owner, response_id).decrypt(encrypted) if encrypted else None

        return await self._run(owner, read)

    async def delete(self, owner: str, response_id: str) -> bool:
        return await self._run(owner, partial(responses.delete, row_id=_row_id(owner, response_id)))

    def close(self) -> None:
        self._store.close()

    async def _run(self, owner: str, work: Callable[[sql.Connection], T]) -> T:
        refusal = (
            "stored responses are out of reach, as the store is down; retry, or send the whole conversation"
        )
        if self._store_error():
            raise Unavailable(refusal)
        try:
            async with asyncio.timeout(MAX_SECONDS), self._turns.of(owner):
                return await self._store.run(work)
        except (StoreError, TimeoutError) as error:
            raise Unavailable(refusal) from error


def _derived(owner: str, response_id: str, purpose: bytes) -> bytes:
    return hmac.digest(response_id.encode(), purpose + owner.encode(), "sha256")


def _row_id(owner: str, response_id: str) -> str:
    return _derived(owner, response_id, b"row ").hex()


def _cipher(owner: str, response_id: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(_derived(owner, response_id, b"key ")))
