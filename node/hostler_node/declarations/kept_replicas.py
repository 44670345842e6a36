"""Keeps loaded the replicas that a master has given this node to keep."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from hostler_common.errors import RequestError, StaleModel
from hostler_common.tasks import Tasks
from hostler_node.models.model import BackendSpec
from hostler_node.scheduling.restarts import LOAD_BACKOFF
from hostler_node.scheduling.runner import Runner


@dataclass(frozen=True)
class _Failure:
    cause: str
    count: int
    at: float


class KeptReplicas:
    """Owns the loads that no request asked for. A kept model counts as pinned."""

    def __init__(self, runner: Runner, on_change: Callable[[], None]) -> None:
        self._runner = runner
        self._on_change = on_change
        self._kept: set[str] = set()
        self._loading: set[BackendSpec] = set()
        self._failures: dict[BackendSpec, _Failure] = {}
        self._tasks = Tasks()

    def follow(self, names: Collection[str]) -> None:
        """Loads the named models that have stopped, and unloads those no longer named. Call it often."""
        runner, now = self._runner, time.monotonic()
        released, self._kept = self._kept.difference(names), set(names)
        runner.keep_loaded(names)
        for name in released & runner.models.keys():
            runner.unload_when_idle(runner.models[name].backend)
        specs = {runner.models[name].backend for name in self._kept & runner.models.keys()}
        for spec, failure in list(self._failures.items()):
            # A failure is reported for a while after the release too, or two such nodes would take turns.
            has_expired = spec not in specs and now - failure.at > LOAD_BACKOFF.max_seconds
            if has_expired or runner.ready_backend(spec):
                del self._failures[spec]
                self._on_change()
        for spec in specs:
            if not runner.is_loaded(spec) and spec not in self._loading and self._is_due(spec, now):
                self._loading.add(spec)
                self._tasks.spawn(self._load(spec))

    def error(self, name: str) -> str:
        model = self._runner.models.get(name)
        failure = self._failures.get(model.backend) if model else None
        return failure.cause if model and failure and not self._runner.ready_backend(model.backend) else ""

    def forget_failure(self, name: str) -> None:
        if model := self._runner.models.get(name):
            self._failures.pop(model.backend, None)
            self._runner.allow_load(model.backend)

    async def close(self) -> None:
        await self._tasks.close()

    def _is_due(self, spec: BackendSpec, now: float) -> bool:
        failure = self._failures.get(spec)
        return failure is None or now - failure.at > LOAD_BACKOFF.delay(failure.count)

    async def _load(self, spec: BackendSpec) -> None:
        try:
            await self._runner.load(spec)
        except StaleModel:
            pass  # `follow` loads what has taken its place
        except RequestError as error:
            earlier = self._failures[spec].count if spec in self._failures else 0
            self._failures[spec] = _Failure(str(error), earlier + 1, time.monotonic())
            self._on_change()
        finally:
            self._loading.discard(spec)
            if spec.name not in self._kept:
                self._runner.unload_when_idle(spec)
