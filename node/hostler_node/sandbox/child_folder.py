"""A child's private folder. It is the child's TMPDIR, and holds its socket and the files that it is given."""

import asyncio
import os
import secrets
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PREFIX = "hostler-child-"

_MAX_PARENT_LENGTH = 40  # a socket's path has at most 107 bytes, and vLLM's names take 37
_STARTING_SECONDS = 600  # a folder that is younger may be waiting for its keeper


class ChildFolder:
    """A child's private temporary folder.

    Its owner must call `remove`, whatever became of `make`. If the node is killed, the keeper does.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self.path = (parent or usual_parent()) / f"{PREFIX}{secrets.token_hex(6)}"

    async def make(self) -> None:
        """Creates the folder. Raises OSError."""
        await asyncio.to_thread(self.path.mkdir, 0o700)

    async def remove(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self.path, ignore_errors=True)


def remove_abandoned() -> None:
    """Removes the folders that no keeper has locked, as after a loss of power. It blocks."""
    if sys.platform == "win32":
        return
    import fcntl

    for folder in usual_parent().glob(f"{PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(descriptor)
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > _STARTING_SECONDS:
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def usual_parent() -> Path:
    """Returns where children's folders go. In /tmp, they would keep confined children from making files."""
    for parent in (os.environ.get("TMPDIR", ""), "/var/tmp"):
        if 0 < len(parent) <= _MAX_PARENT_LENGTH and os.path.isabs(parent) and os.access(parent, os.W_OK):
            return Path(parent)
    return Path(tempfile.gettempdir())
