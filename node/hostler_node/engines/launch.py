"""All that one start of a backend is given. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler_common.config.settings import Config
from hostler_mcp.redaction import Redactor
from hostler_node.devices.visibility import Visibility
from hostler_node.engines.renumbering import renumbered
from hostler_node.models.kcpps import EngineSettings
from hostler_node.models.model import EngineSpec
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.system.processes import Launcher


@dataclass(frozen=True)
class Allotment:
    """A model's part of one card, in bytes."""

    reserved: int
    free: int  # as it starts, with its own reservation
    total: int


@dataclass(frozen=True)
class Launch:
    spec: EngineSpec
    redactor: Redactor
    config: Config
    launcher: Launcher
    servers_file: Path
    visibility: Visibility
    devices: Sequence[int] | None = None  # None leaves the choice of GPUs to the model's own settings
    allotments: Sequence[Allotment] = ()  # one for each card, unless the size of any is unknown
    is_reserved_in_bytes: bool = False  # and so has all that it is thought to need
    spills: bool = False

    @property
    def device_changes(self) -> dict[str, Any]:
        settings = self.spec.settings
        changes = {} if self.devices is None else renumbered(settings, self.devices)
        if self.spills:  # the engines fit a model to their devices only where these are unset
            return changes | {"gpulayers": -1, "tensor_split": None}
        if self.is_reserved_in_bytes and len(self.devices or ()) > 1 and self.allotments:
            whole = sum(allotment.reserved for allotment in self.allotments)
            changes["tensor_split"] = [round(each.reserved / whole, 4) for each in self.allotments]
        return changes

    @property
    def needs(self) -> EngineNeeds:
        spec, cache = self.spec, self.config.cache_dir
        # A download's folder has its shards and its tokenizer too.
        mentioned = (
            Path(text).relative_to(cache) for text in spec.mentions() if Path(text).is_relative_to(cache)
        )
        downloads = [cache.joinpath(*path.parts[:2]) for path in mentioned]
        return EngineNeeds(
            reads=[*spec.files(), *downloads, *([self.servers_file.parent] if spec.servers else [])],
            settings=[value for value in spec.passthrough.values() if isinstance(value, str)],
            hosted=spec.servers,
        )

    @property
    def card_count(self) -> int:
        return len(self.allotments) or len(self.devices or ()) or 1

    @property
    def settings(self) -> EngineSettings:
        return self.spec.settings.model_copy(update=self.device_changes)

    @property
    def environment(self) -> dict[str, str]:
        return {
            **self.spec.env,
            **({} if self.devices is None else self.visibility.environment(self.devices)),
        }
