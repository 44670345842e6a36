"""Probes the external servers that are not in use, so that status is true of them before any request."""

import asyncio
from contextlib import suppress

from hostler_common.errors import RequestError
from hostler_common.tasks import Tasks
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import BackendSpec, EngineModel
from hostler_node.scheduling.runner import Runner


class Externals:
    """A server that is new, or back from a failure, is made ready. One that was unloaded stays so."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._probing: set[BackendSpec] = set()
        self._seen: set[BackendSpec] = set()

    async def run(self, seconds: float) -> None:
        tasks = Tasks()
        try:
            while True:
                models = [
                    model
                    for model in self._runner.models.values()
                    if ENGINES[model.backend.engine].is_external
                ]
                self._seen &= {model.backend for model in models}
                for model in models:
                    if model.backend not in self._probing and model.backend not in self._runner.residents:
                        self._probing.add(model.backend)
                        tasks.spawn(self._probe(model))
                await asyncio.sleep(seconds)
        finally:
            await tasks.close()

    async def _probe(self, model: EngineModel) -> None:
        runner, spec = self._runner, model.backend
        backend = runner.new_backend(model)
        try:
            await backend.start()
        except RequestError as error:
            runner.show_error(model, f"{model.name}: {error}")
        else:
            if spec not in self._seen or runner.last_error.get(model.name):
                self._seen.add(spec)
                runner.forget_failures(spec)
                with suppress(RequestError):  # a failed load is logged
                    await runner.load(spec)
        finally:
            self._probing.discard(spec)
            await backend.stop()
