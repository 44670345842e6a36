"""Stand-ins for the names of tools and arguments that an LLM provider refuses. No I/O.

An alias ends in a hash of the real name, and depends on nothing else. So it stays good when the catalog
changes, and never comes to mean another tool.
"""

import hashlib
import re
from collections.abc import Iterable

import msgspec

from hostler_common.json_depth import MAX_JSON_VALUES, count_values

MAX_LENGTH = 64
PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # OpenAI and Anthropic take such a name as it is.

_HASHED = re.compile(r"_[0-9a-f]{8}\Z")
_HASHED_KEY = re.compile(rb'_[0-9a-f]{8}"\s*:')


def alias(name: str) -> str:
    """Returns a stand-in for a name, which every provider accepts."""
    stem = re.sub(r"^(?![A-Za-z_])", "_", re.sub(r"[^A-Za-z0-9_-]", "_", name))
    suffix = "_" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return stem[: MAX_LENGTH - len(suffix)] + suffix


def may_be_alias(name: str) -> bool:
    return _HASHED.search(name) is not None


def may_hold_alias(arguments: msgspec.Raw) -> bool:
    return _HASHED_KEY.search(memoryview(arguments)) is not None


def argument_alias(name: str) -> str:
    """Returns an argument's own name, or an alias if Anthropic would refuse that."""
    return name if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) else alias(name)


def with_real_names(arguments: msgspec.Raw, names: Iterable[str]) -> msgspec.Raw:
    """`names` are the arguments that the tool's schema has."""
    if len(arguments) > MAX_JSON_VALUES and count_values(arguments, with_numbers=False) > MAX_JSON_VALUES:
        return arguments  # No language model wrote these, and building their keys would take much memory.
    real = {argument_alias(name): name for name in names}
    try:
        given = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except ValueError:  # a name that is not text, which is the server's to refuse
        return arguments
    renamed = {real.get(name, name): value for name, value in given.items()}
    return arguments if renamed.keys() == given.keys() else msgspec.Raw(msgspec.json.encode(renamed))
