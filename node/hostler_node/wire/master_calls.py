"""A node's way to call its masters, and what they have told it about ranking."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hostler_common.errors import BackendFailed, BadRequest, RequestError, Unavailable, WrongKindOfModel
from hostler_common.rpc import calls
from hostler_common.rpc.link import Link
from hostler_common.rpc.route_pb2 import RankingSettings, Reply, Request


class MasterCalls:
    """Uplinks lend it their links. Any master will do for a call, as they share their models and store."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.ranking = RankingSettings()  # as the last master to speak has them
        self._links: list[Link] = []
        self._on_change = on_change

    @property
    def is_joined(self) -> bool:
        return bool(self._links)

    @contextmanager
    def through(self, link: Link) -> Iterator[None]:
        self._links.append(link)
        self._on_change()
        try:
            yield
        finally:
            self._links.remove(link)

    def follow(self, ranking: RankingSettings) -> None:
        self.ranking = ranking
        self._on_change()

    async def call(self, request: Request, body: bytes) -> calls.Answer:
        """Raises RequestError."""
        if not self._links:
            raise Unavailable("the node has not joined a master")
        link = self._links[0]
        try:
            return await calls.call(link, request, body)
        except BaseException:
            if link in self._links:  # The next call tries another master, as this one may be at fault.
                self._links.remove(link)
                self._links.append(link)
            raise


def require_success(reply: Reply, model: str) -> None:
    """Raises unless the model has answered a call."""
    if reply.status != 200:
        kind = BadRequest if reply.status in (400, 413, 422) else BackendFailed
        raise kind(f"{model} answered {reply.status}")


def is_about_the_text(error: RequestError) -> bool:
    """Returns whether the model refused what it was sent, and so may well take something else."""
    return isinstance(error, BadRequest) and not isinstance(error, WrongKindOfModel)
