"""The table of routes: finds the one for a method and a path. No I/O."""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from starlette.routing import compile_path

from hostler_common.apis import ollama, openai
from hostler_master.http.access import Right
from hostler_master.http.request import HttpRequest

_BASES = ("", openai.BASE, ollama.BASE, "/router", "/router/v1")  # what a client's base URL may lack
_MAX_SEGMENTS = 5  # of any route


class Route(NamedTuple):
    method: str
    path: str  # may have parameters, as in /v1/models/{model}
    right: Right
    serve: Callable[[HttpRequest], Awaitable[None]]

    def is_spelled_as(self, raw_path: bytes) -> bool:
        """Returns whether the path was sent as the route spells it.

        Only a parameter may be percent-encoded, or a request could slip past a proxy's rule for a path.
        """
        ours, sent = self.path.encode().split(b"/"), raw_path.split(b"/")
        pairs = zip(ours, sent, strict=False)  # a last parameter may span several segments
        return len(sent) >= len(ours) and all(b"{" in own or own == given for own, given in pairs)


class RouteTable:
    """A path is matched as it was sent, so no other spelling of it can reach its route."""

    def __init__(self) -> None:
        self._exact: dict[tuple[str, str], Route] = {}
        self._patterns: list[tuple[re.Pattern[str], Route]] = []  # every route, in the order added
        self._by_prefix: dict[str, list[tuple[str, Route]]] = {}  # by method; these end in a `:path`
        self.absent: dict[str, str] = {}  # for a path that clients expect and we lack, the reason

    def __iter__(self) -> Iterator[Route]:
        return (route for _, route in self._patterns)

    def add(self, route: Route) -> None:
        """Adds a route. A GET route answers HEAD too."""
        pattern, _, parameters = compile_path(route.path)
        for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
            self._patterns.append((pattern, route._replace(method=method)))
            if not parameters:
                self._exact[method, route.path] = route._replace(method=method)
            elif len(parameters) == 1 and route.path.endswith(":path}"):
                prefix = route.path.partition("{")[0]
                self._by_prefix.setdefault(method, []).append((prefix, route._replace(method=method)))

    def find(self, method: str, path: str, raw_path: bytes) -> Route | None:
        if b"%" not in raw_path and (exact := self._exact.get((method, path))):
            return exact
        for prefix, route in self._by_prefix.get(method, ()):
            if raw_path.startswith(prefix.encode()) and "\n" not in path:
                return route
        return next((route for route in self.at(path, raw_path) if route.method == method), None)

    def at(self, path: str, raw_path: bytes) -> list[Route]:
        """Returns the routes of every method on this path."""
        matching = (route for pattern, route in self._patterns if pattern.fullmatch(path))
        return [route for route in matching if route.is_spelled_as(raw_path)]

    def meant_by(self, path: str) -> str | None:
        """Returns the route that a wrong base URL, a stray slash or another letter case has missed."""
        segments = [segment for segment in path.lower().split("/") if segment][-_MAX_SEGMENTS:]
        for start in range(len(segments)):
            ending = "/" + "/".join(segments[start:])
            for base in _BASES:
                for pattern, route in self._patterns:
                    if pattern.fullmatch(base + ending):
                        return re.sub(r":\w+(?=\})", "", route.path)  # without a parameter's converter
        return None
