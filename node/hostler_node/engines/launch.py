"""All that one start of a backend is given. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_mcp.redaction import Redactor
from hostler_node.devices.visibility import Visibility
from hostler_node.models.model import BackendSpec
from hostler_node.prompt_cache.files import ConversationFiles
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.system.processes import Launcher


@dataclass(frozen=True)
class Allocation:
    """A model's part of one card, in bytes."""

    reserved: int
    free: int  # as it starts, with its own reservation
    total: int


@dataclass(frozen=True)
class Launch:
    spec: BackendSpec
    redactor: Redactor
    config: Config
    launcher: Launcher
    servers_file: Path
    visibility: Visibility
    conversations: ConversationFiles
    devices: Sequence[int] | None = None  # None leaves the choice of GPUs to the model's own settings
    allocations: Sequence[Allocation] = ()  # one for each card, unless the size of any is unknown
    is_reserved_in_bytes: bool = False  # and so has all that it is thought to need
    spills: bool = False
    has_gpu: bool = True  # False if it was given none, or the host has none
    has_several_owners: bool = False  # as the prompt cache of the model's last backend found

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
            hosted=spec.servers,
        )

    @property
    def card_count(self) -> int:
        return len(self.allocations) or len(self.devices or ()) or 1

    @property
    def environment(self) -> dict[str, str]:
        return {
            **self.spec.env,
            **({} if self.devices is None else self.visibility.environment(self.devices)),
        }
