"""The names of a GGUF that is split over several files, as in `model-00001-of-00003.gguf`. No I/O."""

import re
from pathlib import Path

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def all_shards(name: str) -> list[str]:
    """Returns the names of all of a model's files in order, given any one of them."""
    if (found := _SHARD.fullmatch(name)) is None:
        return [name]
    stem, _, total, suffix = found.groups()
    return [f"{stem}-{number:05}-of-{total}{suffix}" for number in range(1, max(int(total), 1) + 1)]


def without_shard_number(name: str) -> str:
    return _SHARD.sub(r"\1\4", name)


def shards(path: Path) -> list[Path]:
    """Returns the files that an engine reads when it is given this one."""
    names = all_shards(path.name)
    return [path.with_name(name) for name in names] if names[1:] and names[0] == path.name else [path]
