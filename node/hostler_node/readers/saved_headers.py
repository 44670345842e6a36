"""Keeps the GGUF headers that a node has read for its next start. It blocks."""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from hostler_common.config.private_files import make_private_dir, write_private
from hostler_common.spec.gguf import KNOWN_HEADERS

log = logging.getLogger("hostler.node")


class SavedHeaders:
    def __init__(self, file: Path) -> None:
        self._file = file
        with suppress(OSError, ValueError):
            saved = msgspec.msgpack.decode(file.read_bytes(), type=dict[bytes, tuple[str, bytes]])
            KNOWN_HEADERS.packed = saved | KNOWN_HEADERS.packed
        self._saved = KNOWN_HEADERS.packed

    def save(self) -> None:
        if (packed := KNOWN_HEADERS.packed) is not self._saved:
            self._saved = packed
            try:
                make_private_dir(self._file.parent)
                write_private(self._file, msgspec.msgpack.encode(packed))
            except OSError as error:
                log.warning("cannot cache GGUF headers in %s: %s", self._file, error.strerror)
