"""Merges several servers' prompts, resources or templates into one listing. No I/O.

A prompt takes its server's prefix, and a name that two servers share is refused. A URI can take no prefix,
so one that two servers share is listed once for each, as `hostler:SERVER/URI`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

SCHEME = "hostler:"

_IDENTIFIERS = {"prompts": "name", "resources": "uri", "resourceTemplates": "uriTemplate"}


class ItemOnServer(NamedTuple):
    server: str
    name: str  # as that server knows it


class ItemListing:
    """The prompts, resources or templates of all servers. It never changes."""

    def __init__(self, kind: str, sources: Mapping[str, tuple[str, list[Any]]]) -> None:
        """`sources` has each server's prefix and its items."""
        self.sources = sources
        key = _IDENTIFIERS[kind]
        offers: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)  # by name, then by server
        for server, (prefix, items) in sources.items():
            for item in items:
                # One item without these would make a client refuse the whole listing.
                if (
                    isinstance(item, dict)
                    and isinstance(item.get(key), str)
                    and isinstance(item.get("name"), str)
                ):
                    offers[prefix + item[key] if kind == "prompts" else item[key]][server] = item
        self.items: list[dict[str, Any]] = []
        self.targets: dict[str, ItemOnServer] = {}
        self.shared = {name: list(by_server) for name, by_server in offers.items() if len(by_server) > 1}
        for name, by_server in sorted(offers.items()):
            if name in self.shared and kind == "prompts":
                continue
            for server, item in by_server.items():
                shown = qualified(server, name) if name in self.shared else name
                self.targets[shown] = ItemOnServer(server, item[key])
                self.items.append(
                    {field: value for field, value in item.items() if value is not None} | {key: shown}
                )

    def servers_for(self, uri: str) -> list[str]:
        """Returns the servers whose template fits this URI with the most literal text."""
        fits = [(_fit(template, uri), server) for server, template in self.targets.values()]
        best = max((fit for fit, _ in fits), default=-1)
        return list(dict.fromkeys(server for fit, server in fits if fit == best >= 0))


def _fit(template: str, uri: str) -> int:
    """Returns how many characters the template fixes, or -1 if the URI does not fit.

    A variable may be any text.
    """
    first, *rest = literals = re.split(r"\{[^{}]*\}", template)
    if not (uri.startswith(first) and uri.endswith(literals[-1])) or (not rest and uri != first):
        return -1
    position = len(first)
    for literal in rest:
        if (found := uri.find(literal, position)) < 0:
            return -1
        position = found + len(literal)
    return sum(map(len, literals))


def qualified(server: str, uri: str) -> str:
    return f"{SCHEME}{quote(server, safe='')}/{uri}"


def split_qualified(uri: str) -> ItemOnServer | None:
    server, has_uri, own = uri.removeprefix(SCHEME).partition("/")
    return ItemOnServer(unquote(server), own) if has_uri and uri.startswith(SCHEME) else None
