"""Where each owner's personal servers keep their files."""

import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hostler_node.system.digest import digest

KEPT_DAYS = 30  # A removed owner's files stay this long, in case the removal was a mistake.
_REMOVED = "removed-"


def server_folder(root: Path, owner: str, file: str, server: str) -> Path:
    """It has a readable name, and a digest that keeps apart any two that read alike."""
    readable = re.sub(r"[^\w-]+", "_", f"{file}-{server}", flags=re.ASCII)[:60]
    return root / owner / f"{readable}-{digest([file, server])[:8]}"


def set_aside(root: Path, owners: Iterable[str]) -> None:
    """Renames the folders of removed owners. It blocks."""
    with suppress(OSError):
        for owner in set(os.listdir(root)).intersection(owners):
            with suppress(OSError):
                os.utime((root / owner).rename(root / f"{_REMOVED}{owner}"))


def delete_old(root: Path) -> None:
    """Deletes what was set aside more than KEPT_DAYS ago. It blocks."""
    for folder in root.glob(f"{_REMOVED}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > KEPT_DAYS * 86_400:
                shutil.rmtree(folder)
