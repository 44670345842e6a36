"""A child's private folder. It is the child's TMPDIR, and holds its socket and the files that it is given."""

import asyncio
import os
import secrets
import shutil
import tempfile
from pathlib import Path

PREFIX = "hostler-child-"

_MAX_PARENT_LENGTH = 40  # a socket's path has at most 107 bytes, and vLLM's names take 37


class ChildFolder:
    """Its owner must call `remove`, whatever became of `make`. If the node is killed, the keeper does."""

    def __init__(self, parent: Path | None = None) -> None:
        self.path = (parent or usual_parent()) / f"{PREFIX}{secrets.token_hex(6)}"

    async def make(self) -> None:
        """Raises OSError."""
        await asyncio.to_thread(self.path.mkdir, 0o700)

    async def remove(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self.path, ignore_errors=True)


def usual_parent() -> Path:
    """Not /tmp where that can be helped, as no confined child could then make a file there."""
    for parent in (os.environ.get("TMPDIR", ""), "/var/tmp"):
        if 0 < len(parent) <= _MAX_PARENT_LENGTH and os.path.isabs(parent) and os.access(parent, os.W_OK):
            return Path(parent)
    return Path(tempfile.gettempdir())
