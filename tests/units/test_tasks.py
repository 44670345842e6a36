import asyncio

from hostler_common.tasks import Tasks


async def test_a_service_that_raises_is_started_again():
    tasks, starts = Tasks(), []

    async def service():
        starts.append(len(starts))
        if len(starts) < 3:
            raise BlockingIOError("no more processes")

    await tasks.keep_running(service)
    assert starts == [0, 1, 2]


async def test_a_service_ends_with_its_owner_and_is_not_started_again():
    tasks, starts = Tasks(), asyncio.Queue()

    async def service():
        starts.put_nowait(None)
        await asyncio.Event().wait()

    running = tasks.keep_running(service)
    await starts.get()
    await tasks.close()
    assert running.cancelled() and starts.empty()
