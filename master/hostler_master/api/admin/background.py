"""Lets a route answer before its work is done."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Any

from fastapi import BackgroundTasks, Depends, Response

from hostler_common.errors import RequestError
from hostler_master.api.admin.bodies import Done
from hostler_master.http.fastapi_bridge import RecordOf
from hostler_master.routing.record import RequestRecord, message_of

REFUSAL_SECONDS = 0.3  # time for a node to refuse, so that most mistakes still come back as errors


class BackgroundWork:
    """The work stays its request's, which ends when the work does. Its record then has any late failure."""

    def __init__(self, response: Response, background: BackgroundTasks, record: RequestRecord) -> None:
        self._response = response
        self._background = background
        self._record = record

    async def begin(self, work: Coroutine[Any, Any, Done]) -> Done:
        """Starts the work, and returns its outcome if that comes at once. Otherwise the reply is a 202."""
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task], timeout=REFUSAL_SECONDS)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            return task.result()
        self._response.status_code = 202
        self._background.add_task(self._finish, task)
        return Done()

    async def _finish(self, task: asyncio.Task[Done]) -> None:
        try:
            await task
        except RequestError as error:
            self._record.error, self._record.message = error.code, message_of(error)


async def _background_work(
    response: Response, background: BackgroundTasks, record: RecordOf
) -> BackgroundWork:
    return BackgroundWork(response, background, record)


BackgroundWorkOf = Annotated[BackgroundWork, Depends(_background_work)]
