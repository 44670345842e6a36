"""Checks that a program which a model's file names is on this host. It blocks."""

import os
import shutil
from pathlib import Path

from hostler_common.config.paths import resolve_path


def program_fault(command: str, cwd: str | None, path: str | None, folder: Path) -> tuple[str, str] | None:
    """Returns the key at fault and the message, or None if the program can be run."""
    start = folder / (cwd or "")
    if not os.path.isdir(start):
        return "cwd", f"{cwd} is not a folder on this host; create it or correct the path"
    try:
        beside = resolve_path(command, start)
    except ValueError as error:
        return "command", str(error)
    if (Path(command).name == command and shutil.which(command, path=path)) or shutil.which(beside):
        return None
    return "command", f"{command} is not an executable on this host; install it or give its full path"
