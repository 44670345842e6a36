"""The little that a node needs to know of GGUF files."""

import re
from pathlib import Path

HEADER_BYTES = 1024 * 1024


def shards(path: Path) -> list[Path]:
    """Every file of a split GGUF, given the first."""
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE)
    if not split:
        return [path]
    stem, total, suffix = split.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{total}{suffix}") for n in range(1, max(int(total), 1) + 1)]


def declares_pooling(path: Path) -> bool:
    """Embedding models name their pooling in the GGUF header, and chat models do not."""
    with path.open("rb") as file:
        return b".pooling_type" in file.read(HEADER_BYTES)
