"""Paths as people write them in config files."""

import os
from pathlib import Path, PureWindowsPath

ON_WINDOWS = os.name == "nt"


def resolve_path(text: str, base: Path, *, windows: bool = ON_WINDOWS) -> Path:
    """Resolves a path, starting a relative one at `base`. Raises ValueError if it cannot work here."""
    if "\0" in text:
        raise ValueError("a path cannot hold a NUL character; remove it")
    as_windows = PureWindowsPath(text)
    if windows:
        if as_windows.drive and not as_windows.root:
            raise ValueError(f"{text} is relative to a drive; put a slash after the colon")
        return Path(PureWindowsPath(base, os.path.expanduser(text)).as_posix())
    if (as_windows.drive and not text.startswith("//")) or "\\" in text:
        raise ValueError(f"{text} is a Windows path, but this is not Windows; write the path on this host")
    return base / os.path.expanduser(text)
