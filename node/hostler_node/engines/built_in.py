"""What llama-server and KoboldCpp share: a section of the YAML, GGUF weights, and hosting tools."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from hostler_common.config.settings import Config, Program
from hostler_common.errors import BackendFailed, ConfigError, Problem
from hostler_common.text import well_formed
from hostler_node.engines.base import Backend
from hostler_node.models.arguments import flag_value


class BuiltIn(Backend):
    section: ClassVar[str]  # of the router's YAML
    can_spill = True

    @classmethod
    def find_program(cls, config: Config) -> Path:
        """Raises ConfigError."""
        options: Program = getattr(config, cls.section)
        beside_config = config.file.parent / "bin" / cls.section / cls.program
        wanted = options.binary_path or shutil.which(cls.program) or beside_config
        if found := shutil.which(os.fspath(wanted)):
            return Path(found).absolute()
        missing = (
            f"{wanted} is not an executable file" if options.binary_path else f"{cls.program} is not on PATH"
        )
        message = f"{missing}; install {cls.program} and give its path here"
        raise ConfigError([Problem(str(config.file), f"{cls.section}.binary_path", message)])

    def _last_arguments(self, arguments: Sequence[str]) -> list[str]:
        """A number of layers among the extra arguments would keep a model from spilling."""
        is_fixed = flag_value(arguments, "--n-gpu-layers", "--gpu-layers", "--gpulayers", "-ngl")
        return [*arguments, "--gpu-layers", "-1"] if self.launch.spills and is_fixed else list(arguments)

    async def _fetch_tools_json(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] = {}
    ) -> tuple[int, bytes]:
        limit = self.launch.config.limits.control_bytes
        status, reply = await self.endpoints[0].fetch(method, path, body, limit, headers)
        return status, well_formed(reply)

    def _decode(self, status: int, body: bytes, kind: Any) -> Any:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._unexpected(status, body) from error

    def _unexpected(self, status: int, body: bytes) -> BackendFailed:
        return self.endpoints[0].unexpected(status, body)
