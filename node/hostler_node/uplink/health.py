"""A node has no port, so it shows its health by keeping one file fresh."""

import time
from contextlib import suppress

from hostler_common.config.private_files import make_private_dir, state_dir
from hostler_common.config.settings import Config

FRESH_SECONDS = 15


def mark_joined(config: Config, joined: bool) -> None:
    file = state_dir(config) / "joined"
    with suppress(OSError):
        if joined:
            make_private_dir(file.parent)
            file.touch()
        else:
            file.unlink()


def is_joined(config: Config) -> bool:
    try:
        return time.time() - (state_dir(config) / "joined").stat().st_mtime < FRESH_SECONDS
    except OSError:
        return False
