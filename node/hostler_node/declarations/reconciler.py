"""Brings each declared model to the state that the masters want."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, RequestError
from hostler_common.rpc.route_pb2 import Assignment, DesiredState, ObservedState
from hostler_common.spec.hub import Pin
from hostler_common.spec.versions import MAX_DECLARATIONS, NAME, Stage, Version, reason_to_refuse
from hostler_common.tasks import Changes, Tasks, wait_for_event
from hostler_node.declarations.kept_replicas import KeptReplicas
from hostler_node.declarations.saved import SavedDeclarations
from hostler_node.models.model import EngineModel, Model
from hostler_node.readers.declared import Declared
from hostler_node.scheduling.runner import Runner
from hostler_node.watcher import Watcher

log = logging.getLogger("hostler.node")

REVIEW_SECONDS = 0.25


@dataclass
class _Entry:
    revision: int = 0
    assignment: Assignment = field(default_factory=Assignment)
    serving: Version | None = None
    wanted: Version | None = None  # None if it is refused
    on_trial: Version | None = None  # offered in place of `serving` while it loads
    trial: asyncio.Task[None] | None = None  # it lasts until the outcome is what the node offers
    refusal: str = ""
    failure: str = ""  # of the last trial
    logged: str = ""


class Reconciler:
    """Owns what the node holds of each declaration. A loaded version is given up only for one that loads."""

    def __init__(
        self, config: Config, watcher: Watcher, runner: Runner, on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._runner = runner
        self._on_change = on_change
        self._kept = KeptReplicas(runner, on_change)
        self._saved = SavedDeclarations(config)
        self._entries: dict[str, _Entry] = {}
        self._withdrawn: dict[str, int] = {}  # the revision at which each was
        self._due = asyncio.Event()
        self._trial_ended = Changes()
        self._tasks = Tasks()
        watcher.listeners.append(self._due.set)

    async def restore(self) -> None:
        """Reads the saved declarations that `models.from_master` still allows, before the first scan."""
        await asyncio.to_thread(self._saved.load)
        for name, versions in self._saved.declared.items():
            serving, wanted = (None if not each or self._refusal_of(each) else each for each in versions)
            if newest := wanted or serving:
                self._entries[name] = _Entry(
                    assignment=Assignment(version=newest.id), serving=serving, wanted=newest
                )
        self._watcher.declared = self._to_offer()

    def apply(self, desired_state: DesiredState) -> None:
        name, entry = desired_state.name, self._entries.get(desired_state.name)
        if desired_state.revision < (entry.revision if entry else self._withdrawn.get(name, 0)):
            return
        if entry and entry.trial and entry.assignment.version != desired_state.assignment.version:
            entry.trial.cancel()
        if not desired_state.assignment.version:
            if self._entries.pop(name, None):
                log.info("%s is no longer declared for this node", name)
                self._withdrawn[name] = desired_state.revision
        elif entry or (NAME.fullmatch(name) and len(self._entries) < 2 * MAX_DECLARATIONS):
            self._take(self._entries.setdefault(name, _Entry()), desired_state)
        self._due.set()
        self._on_change()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._due, REVIEW_SECONDS if self._entries else 3600)
            self._due.clear()
            for name, entry in self._entries.items():
                self._review(name, entry)
            await self._offer()
            self._kept.follow([name for name, entry in self._entries.items() if self._keeps(name, entry)])
            lasting = {name: Declared(entry.serving, entry.wanted) for name, entry in self._entries.items()}
            lasting = {name: declared for name, declared in lasting.items() if any(declared)}
            if lasting != self._saved.declared:
                await asyncio.to_thread(self._saved.save, lasting)

    async def close(self) -> None:
        await self._tasks.close()
        await self._kept.close()

    def is_updating(self, name: str) -> bool:
        return name in self._entries and self._entries[name].trial is not None

    async def has_replaced(self, model: Model) -> bool:
        """Returns whether a rollout has put another version in its place, or does so when a trial ends."""
        if model.name not in self._entries:
            return False
        if self._watcher.scan.models.get(model.name) is model:
            await self._trial_ended.wait_until(lambda: not self.is_updating(model.name))
        return self._watcher.scan.models.get(model.name) is not model

    def observed_states(self) -> list[ObservedState]:
        observed_states = []
        for name, entry in self._entries.items():
            stage, error = self._stage(name, entry)
            observed = ObservedState(
                name=name,
                revision=entry.revision,
                assignment=entry.assignment,
                stage=stage,
                error=error[:1000],
            )
            if entry.serving and name in self._watcher.scan.models and stage is not Stage.CLASH:
                observed.serving = entry.serving.id
                observed.load_error = "" if entry.trial else self._kept.error(name)[:1000]
            observed_states.append(observed)
        return observed_states

    def whole_but_not_offered(self) -> dict[str, Pin]:
        scan = self._watcher.scan
        return {
            name: entry.wanted.pin
            for name, entry in self._entries.items()
            if entry.wanted and entry.wanted.pin and name not in scan.models
            if isinstance(scan.versions.get((name, entry.wanted.id)), Model)
        }

    def _refusal_of(self, version: Version) -> str:
        return reason_to_refuse(version.document, self._config.models.from_master)

    def _take(self, entry: _Entry, desired_state: DesiredState) -> None:
        new, old = desired_state.assignment, entry.assignment
        if (new.version, new.applied) != (old.version, old.applied):
            try:
                version = msgspec.json.decode(desired_state.version, type=Version)
                entry.refusal = self._refusal_of(version)
            except ValueError as error:
                entry.refusal = f"the master sent a declaration that it cannot read ({str(error)[:200]})"
            entry.wanted, entry.failure = None if entry.refusal else version, ""
            self._kept.forget_failure(desired_state.name)
            if entry.wanted and entry.wanted.pin:
                self._watcher.downloads.retry_now(entry.wanted.pin)
        entry.revision, entry.assignment = desired_state.revision, desired_state.assignment

    def _stage(self, name: str, entry: _Entry) -> tuple[Stage, str]:
        scan, wanted = self._watcher.scan, entry.wanted
        if wanted is None:
            return Stage.REFUSED, entry.refusal
        if name in scan.clashes:
            return Stage.CLASH, "it has a file of this name, which wins; remove that to use the declaration"
        if entry.trial:
            return Stage.UPDATING, ""
        if entry.failure:
            return Stage.FAILED, entry.failure
        match scan.versions.get((name, wanted.id)):
            case Model() as model:
                is_offered = entry.serving is not None and scan.models.get(name) is model
                return Stage.CURRENT if is_offered else Stage.STAGED, ""
            case Pin() as pin:
                error = self._watcher.downloads.progress(pin).error if pin == scan.downloads.get(name) else ""
                return Stage.FAILED if error else Stage.DOWNLOADING, error
            case list() as problems:
                return Stage.FAILED, "; ".join(map(str, problems))
            case str() as refusal:
                return Stage.REFUSED, refusal
        error = self._watcher.folder_error
        return Stage.FAILED if error else Stage.WAITING, error

    def _review(self, name: str, entry: _Entry) -> None:
        stage, error = self._stage(name, entry)
        if error != entry.logged:
            entry.logged = error
            if stage in (Stage.REFUSED, Stage.CLASH):
                log.warning("this node does not take the declaration of %s: %s", name, error)
            elif error:
                log.error("cannot use the declaration of %s: %s", name, error)
        if stage is not Stage.STAGED:
            return
        assert entry.wanted is not None
        if entry.assignment.switch == Assignment.NOW:
            entry.trial = self._tasks.spawn(self._try(name, entry, entry.wanted))
            entry.trial.add_done_callback(lambda _: self._end_trial(entry))
            self._on_change()
        elif entry.assignment.switch == Assignment.IF_IDLE and not self._is_loaded(name):
            entry.serving = entry.wanted

    def _is_loaded(self, name: str) -> bool:
        model = self._runner.models.get(name)
        return model is not None and self._runner.is_loaded_or_awaited(model.backend)

    def _keeps(self, name: str, entry: _Entry) -> bool:
        is_offered = bool(entry.serving or entry.trial) and name not in self._watcher.scan.clashes
        return entry.assignment.keep_loaded and is_offered

    def _to_offer(self) -> dict[str, Declared]:
        offers = {
            name: Declared(entry.on_trial or entry.serving, entry.wanted)
            for name, entry in self._entries.items()
        }
        return {name: declared for name, declared in offers.items() if any(declared)}

    async def _offer(self) -> None:
        """Returns once the node's models agree with `_entries`."""
        self._watcher.declared = self._to_offer()
        if self._watcher.declared != self._watcher.scanned_for:
            # Shielded, as a trial may be cancelled, and a scan's thread would then outlive its lock.
            await asyncio.shield(self._tasks.spawn(self._watcher.rescan()))

    async def _try(self, name: str, entry: _Entry, version: Version) -> None:
        """Offers the version and loads it. If that fails, the earlier one is offered and loaded again."""
        log.info("changing %s to version %s", name, version.id)
        was_loaded, entry.on_trial = self._is_loaded(name), version
        try:
            await self._offer()
            scan = self._watcher.scan
            model = scan.models.get(name)
            if not isinstance(model, EngineModel) or model is not scan.versions.get((name, version.id)):
                cause = scan.error(name) or self._watcher.folder_error
                raise BackendFailed(cause or "its files have changed")
            await self._runner.load(model.backend)
            entry.serving = version
        except RequestError as error:
            entry.failure = str(error)
        finally:
            entry.on_trial = None
        await self._offer()
        if entry.failure and was_loaded:
            self._tasks.spawn(self._load_again(name))

    def _end_trial(self, entry: _Entry) -> None:
        entry.trial = None
        self._trial_ended.notify()
        self._due.set()
        self._on_change()

    async def _load_again(self, name: str) -> None:
        if model := self._runner.models.get(name):
            with suppress(RequestError):  # a failed load is logged
                await self._runner.load(model.backend)
