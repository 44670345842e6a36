"""Decides how much memory each model needs, and remembers what each was seen to use."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil

from pydantic import TypeAdapter

from hostler_common.config.private_files import state_dir, write_private_json
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.devices.survey import Devices
from hostler_node.engines.estimate import Estimate
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import BackendSpec, EngineModel
from hostler_node.scheduling.residents import Needs
from hostler_node.system.digest import digest

log = logging.getLogger("hostler.node")

MAX_BYTES = 2**60  # a damaged header may give any number, and the node route carries only 64 bits

DECLARED, MEASURED, ESTIMATED, RAISED = "declared", "measured", "estimated", "raised"
_CONDITIONS_VERSION = "2:"
_AS_JSON = TypeAdapter(EngineSpec)


@dataclass(frozen=True)
class _Known:
    spec: BackendSpec
    estimate: Estimate
    conditions: str  # a digest of all that its peak depends on


class Sizing:
    """Owns the estimates and the remembered peaks. Its constructor, `prepare` and `save` are blocking."""

    def __init__(self, devices: Devices) -> None:
        self._config = config = devices.config
        self._devices = devices
        self._file = state_dir(config) / "memory.json"
        self._known: dict[str, _Known] = {}
        self._previous: dict[str, _Known] = {}  # for the revisions that still run while `prepare` works
        self._raised: dict[BackendSpec, int] = {}
        self._saved_at = 0.0
        try:
            self._saved_at = self._file.stat().st_mtime
            saved = json.loads(self._file.read_bytes())
            self._peaks = {name: (str(conditions), int(size)) for name, (conditions, size) in saved.items()}
        except (OSError, ValueError, TypeError, AttributeError, OverflowError):
            self._peaks = {}
        self._saved = dict(self._peaks)

    def prepare(self, models: Mapping[str, EngineModel]) -> None:
        """Estimates the models that are new or changed."""
        known = {}
        for name, model in models.items():
            if model.backend.placement.is_by_memory:
                earlier = self._known.get(name)
                known[name] = earlier if earlier and earlier.spec == model.backend else self._estimate(model)
        self._previous, self._known = self._known, known

    def save(self) -> None:
        if (peaks := self._peaks.copy()) != self._saved:
            self._saved = peaks
            try:
                write_private_json(self._file, peaks)
            except OSError as error:
                log.warning("cannot remember the models' memory in %s: %s", self._file, error.strerror)

    def needs_of(self, model: EngineModel) -> Needs:
        spec, policy, engine = model.backend, model.policy, ENGINES[model.backend.engine]
        placement, gpus = spec.placement, spec.placement.gpus
        if gpus != 0 and (placement.devices > 1 or placement.share or (placement.devices and gpus == "auto")):
            count = placement.devices or (1 if gpus == "auto" else ceil(gpus))
            gpus = count if self._config.backend.gpus else 1  # Without that list, all cards are one device.
        slots = engine.slots(spec, self._config)
        needs = Needs(model.name, 1 if gpus == "auto" else gpus, policy.ttl, policy.pinned, slots)
        if (known := self._find(spec)) is None:
            return replace(needs, most_of_each=placement.share or 1)
        if spec.placement.cpu_only and not self._devices.is_ram:
            return replace(needs, gpus=0)
        memory, source = self._memory(known)
        if not memory:
            return needs  # a whole GPU, until a run has shown more
        return replace(
            needs,
            gpus=0 if gpus == "auto" else gpus,
            memory=min(memory, MAX_BYTES),
            memory_source=source,
            per_further_device=known.estimate.per_further_device if source == ESTIMATED else 0,
            can_spill=engine.can_spill,
            attention_heads=known.estimate.attention_heads,
        )

    def remember_peak(self, spec: BackendSpec, size: int) -> None:
        if (known := self._find(spec)) and not ENGINES[spec.engine].fills_its_reservation:
            self._peaks[spec.name] = known.conditions, size
            if spec.placement.memory is None:
                self._raised.pop(spec, None)

    def raise_need(self, spec: BackendSpec, size: int) -> None:
        self._raised[spec] = size

    def forget_raise(self, spec: BackendSpec) -> None:
        self._raised.pop(spec, None)

    def _find(self, spec: BackendSpec) -> _Known | None:
        candidates = (self._known.get(spec.name), self._previous.get(spec.name))
        return next((known for known in candidates if known and known.spec == spec), None)

    def _memory(self, known: _Known) -> tuple[int, str]:
        spec = known.spec
        conditions, peak = self._peaks.get(spec.name, ("", 0))
        if spec in self._raised:
            return self._raised[spec], RAISED
        if spec.placement.memory:
            return spec.placement.memory, DECLARED
        if conditions == known.conditions and peak > 0:
            return peak, MEASURED
        return known.estimate.size, ESTIMATED

    def _estimate(self, model: EngineModel) -> _Known:
        spec, config = model.backend, self._config
        estimate = ENGINES[spec.engine].estimate(model, config, on_gpu=self._devices.are_gpus)
        # Defaults are left out, so that a new field makes no model forget its peak.
        of_model = _AS_JSON.dump_python(spec, mode="json", exclude_defaults=True)
        of_node = [[each.extra_args for each in config.programs.values()], self._devices.are_gpus]
        conditions = _CONDITIONS_VERSION + digest([of_model, spec.fingerprints, of_node])
        saved, peak = self._peaks.get(spec.name, (conditions, 0))
        if not saved.startswith(_CONDITIONS_VERSION) and model.created <= self._saved_at:
            # An earlier release hashed other fields. Its peak holds unless the model was edited since.
            self._peaks[spec.name] = conditions, peak
        return _Known(spec, estimate, conditions)
