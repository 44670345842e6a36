"""What masters and nodes must agree on about a declared model. No I/O."""

import hashlib
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import msgspec

from hostler_common.spec.hub import Pin
from hostler_common.spec.hub_names import names_hub

NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
NAME_RULE = "a model's name has up to 128 letters, digits and . _ + -, and begins with a letter or a digit"
MAX_DECLARATIONS = 1000

# A list of what is allowed, so that a key from a later release is refused until it has been considered.
_HUB_KEYS = (
    "engine",
    "weights",
    "context",
    "parallel",
    "gpus",
    "memory",
    "ttl",
    "pinned",
    "sleep",
    "share_cache",
    "toolsets",
    "system_prompt",
)


class Version(msgspec.Struct, frozen=True):
    """One content of a declaration. Its `nodes` and `replicas` are no part of that."""

    id: str  # a digest of the document and the pinned files
    document: dict[str, Any]
    pin: Pin | None
    created: int


class Stage(StrEnum):
    """How far a node has come with the version that it was last sent."""

    WAITING = "waiting"  # it has not looked at it yet
    DOWNLOADING = "downloading"
    STAGED = "staged"  # it is whole, and waits for the node's turn
    UPDATING = "updating"
    CURRENT = "current"
    FAILED = "failed"
    REFUSED = "refused"
    CLASH = "clash"  # the node has a file of that name


def declared_identity(name: str) -> str:
    """Returns the stored identity of all a declaration's versions, so that a rollout keeps its ID."""
    return hashlib.sha256(f"declaration {name}".encode()).hexdigest()[:32]


def keys_beyond_hub(document: Mapping[str, Any]) -> list[str]:
    """Returns the keys that only a node with `models.from_master: any` accepts."""
    beyond = [key for key in document if key not in _HUB_KEYS]
    return ["weights", *beyond] if not names_hub(str(document.get("weights", "hf:"))) else beyond


def reason_to_refuse(document: Mapping[str, Any], from_master: str) -> str:
    remedy = "in its YAML, and restart it"
    beyond = ["weights that are not hf:" if key == "weights" else key for key in keys_beyond_hub(document)]
    if from_master not in ("hub", "any"):
        return f"its models.from_master is none; set {'any' if beyond else 'hub'} {remedy}"
    if from_master == "hub" and beyond:
        cause = f"its models.from_master is hub, which takes no {' or '.join(beyond)}"
        return f"{cause}; do without, or set any {remedy}"
    return ""
