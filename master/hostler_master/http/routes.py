"""The table of routes: finds the one for a method and a path. No I/O."""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from starlette.routing import compile_path

from hostler_master.http.access import Right
from hostler_master.http.request import HttpRequest


class Route(NamedTuple):
    method: str
    path: str  # may have parameters, as in /v1/models/{model}
    right: Right
    serve: Callable[[HttpRequest], Awaitable[None]]


class RouteTable:
    """A path is matched as it was sent, so no other spelling of it can reach its route."""

    def __init__(self) -> None:
        self._exact: dict[tuple[str, str], Route] = {}
        self._patterns: list[tuple[re.Pattern[str], Route]] = []  # every route, in the order added
        self.switched_off: dict[str, str] = {}  # for a path that the config leaves out, the key to blame

    def __iter__(self) -> Iterator[Route]:
        return (route for _, route in self._patterns)

    def add(self, route: Route) -> None:
        pattern, _, parameters = compile_path(route.path)
        self._patterns.append((pattern, route))
        if not parameters:
            self._exact[route.method, route.path] = route

    def find(self, method: str, path: str) -> Route | None:
        return self._exact.get((method, path)) or next(
            (route for route in self.at(path) if route.method == method), None
        )

    def at(self, path: str) -> list[Route]:
        """The routes of every method on this path."""
        return [route for pattern, route in self._patterns if pattern.fullmatch(path)]
