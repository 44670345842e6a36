"""The file in which a node keeps its declarations, so that it can restart without a master. Blocking."""

import logging

import msgspec

from hostler_common.config import Config
from hostler_common.declarations import NAME
from hostler_common.private_files import state_dir, write_private_json
from hostler_node.models.declared import Declared

log = logging.getLogger("hostler.node")


class SavedDeclarations:
    def __init__(self, config: Config) -> None:
        self._file = state_dir(config) / "declarations.json"
        self.declared: dict[str, Declared] = {}

    def load(self) -> None:
        try:
            found = msgspec.json.decode(self._file.read_bytes(), type=dict[str, Declared])
            self.declared = {name: declared for name, declared in found.items() if NAME.fullmatch(name)}
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            log.warning("cannot read %s, so the declarations are taken from the master again", self._file)

    def save(self, declared: dict[str, Declared]) -> None:
        self.declared = declared
        try:
            write_private_json(self._file, msgspec.to_builtins(declared))
        except OSError as error:
            log.warning("cannot keep the declarations in %s: %s", self._file, error.strerror)
