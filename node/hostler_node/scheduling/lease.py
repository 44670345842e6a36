"""One request's claim on a loaded backend."""

import asyncio

from hostler_common.apis.base import ApiRoute
from hostler_common.errors import BackendFailed, Blame, Phase
from hostler_common.tasks import Wakeup
from hostler_node.engines.base import Backend
from hostler_node.engines.prompt_caches import NO_USE, CacheRequest, CacheUse
from hostler_node.models.model import BackendSpec
from hostler_node.scheduling.queues import Ticket
from hostler_node.scheduling.scheduler import Scheduler
from hostler_node.scheduling.shared_context import SharedContext, TokenClaim


class BackendLease:
    """Keeps one backend loaded until it is released. Use it in a `with` block.

    If the backend hangs, the block ends with BackendFailed, so that the master can move the request.
    """

    def __init__(
        self,
        scheduler: Scheduler[BackendSpec],
        ticket: Ticket[BackendSpec],
        backend: Backend,
        movable: set["BackendLease"],
    ) -> None:
        """`movable` has the backend's leases whose requests could still go elsewhere."""
        self.backend = backend
        self.phase = Phase.QUEUED  # its user advances it
        self.cache_use = NO_USE
        self._scheduler = scheduler
        self._ticket = ticket
        self._movable = movable
        self._task: asyncio.Task[object] | None = None
        self._cause = ""

    def __enter__(self) -> Backend:
        self._task = asyncio.current_task()
        self._movable.add(self)
        self.backend.keep_output_private()
        return self.backend

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        self.release()
        if self._cause and task is not None and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise BackendFailed(self._cause, phase=self.phase, blame=Blame.REPLICA)

    def stay(self) -> None:
        """Marks the request as unable to move, so it waits for a hung backend to wake or restart."""
        self._movable.discard(self)

    def interrupt(self, cause: str) -> None:
        assert self._task is not None
        self.stay()
        self._cause = cause
        self._task.cancel()

    def release(self) -> None:
        self.stay()
        self._end_cache_use()
        self._scheduler.finish(self._ticket)

    def use_cache(self, route: ApiRoute, body: bytes, owner: str) -> CacheUse:
        """Begins a request's use of the backend's prompt cache, and ends that of the lease's last request."""
        self._end_cache_use()
        expected = self.tokens.expected if self.tokens else 0
        self.cache_use = self.backend.prompt_cache.use(CacheRequest(route, body, owner, expected))
        return self.cache_use

    def _end_cache_use(self) -> None:
        use, self.cache_use = self.cache_use, NO_USE
        use.end()

    @property
    def context(self) -> SharedContext | None:
        """The context that the request shares with others, if it does."""
        ticket = self._ticket
        return ticket.resident.context if ticket.resident and ticket.takes_slot else None

    @property
    def tokens(self) -> TokenClaim | None:
        return self._ticket.tokens

    def claim_tokens(self, claim: TokenClaim) -> asyncio.Future[None]:
        """Returns a future that is done once the claim is admitted, which it may be at once."""
        admitted = Wakeup()
        claim.on_admitted, waiting = admitted.fire, admitted.wait()
        self._scheduler.claim_tokens(self._ticket, claim)
        return waiting

    def keep_alive(self, seconds: float) -> None:
        """Sets the TTL of this run of the backend, unless it is pinned."""
        assert self._ticket.resident is not None
        self._ticket.resident.keep_alive = seconds

    def share(self) -> "BackendLease":
        """Returns a second lease on the backend, for work that may outlive the request and never moves."""
        return BackendLease(self._scheduler, self._scheduler.share_lease(self._ticket), self.backend, set())
