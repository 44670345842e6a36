"""Sizes as people write and read them, in powers of 1,024."""

import re

MB = 1024 * 1024
GB = 1024 * MB

_UNITS = {"k": 1024, "m": MB, "g": GB, "t": 1024 * GB}


def parse_size(value: object) -> int:
    """Parses a size with its unit. A number alone could be bytes or gigabytes, and is refused."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*([kmgt])(?:i?b|i)?", str(value).strip().lower())
    if found is None:
        raise ValueError("must be a size with its unit, such as 512MB or 7.5GB")
    size = int(float(found[1]) * _UNITS[found[2]])
    if not MB <= size <= 1024 * 1024 * GB:
        raise ValueError("must be from 1MB to 1024TB")
    return size


def format_size(size: int) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / MB:.0f} MB"
