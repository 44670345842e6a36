"""The file in which a node keeps its declarations, so that it can restart without a master. Blocking.

It is encrypted, as a declaration may hold a secret.
"""

import logging

import msgspec
from cryptography.fernet import InvalidToken

from hostler_common.config.private_files import make_private_dir, state_dir, write_private
from hostler_common.config.settings import Config
from hostler_common.config.store_key import cipher_for, ensure_store_key, read_store_key
from hostler_common.spec.versions import NAME
from hostler_node.readers.declared import Declared

log = logging.getLogger("hostler.node")


class SavedDeclarations:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._file = state_dir(config) / "declarations.json"
        self.declared: dict[str, Declared] = {}

    def load(self) -> None:
        try:
            data = self._file.read_bytes()
            is_plain = data.startswith(b"{")  # as it was saved before it was encrypted
            text = data if is_plain else cipher_for(read_store_key(self._config) or "").decrypt(data)
            found = msgspec.json.decode(text, type=dict[str, Declared])
            self.declared = {name: declared for name, declared in found.items() if NAME.fullmatch(name)}
            if is_plain:
                self.save(self.declared)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, InvalidToken):
            log.warning("cannot read %s, so the declarations are taken from the master again", self._file)

    def save(self, declared: dict[str, Declared]) -> None:
        self.declared = declared
        try:
            cipher = cipher_for(ensure_store_key(self._config))
            make_private_dir(self._file.parent)
            write_private(self._file, cipher.encrypt(msgspec.json.encode(declared)))
        except OSError as error:
            log.warning("cannot keep the declarations in %s: %s", self._file, error.strerror)
