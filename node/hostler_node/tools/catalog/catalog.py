"""Answers the MCP methods that are not for tools, by finding the server that each request is for."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from hostler_common.config import Limits
from hostler_common.errors import BackendFailed, DeadlineExceeded, Phase, Refusal, RpcError, Unavailable
from hostler_common.mcp_methods import METHODS
from hostler_node.tools.asking import Asker
from hostler_node.tools.catalog.listing import Listing, Target, qualified, split_qualified

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection

PROMPTS, RESOURCES, TEMPLATES = "prompts/list", "resources/list", "resources/templates/list"

_NOT_FOUND_CODES = (RpcError.RESOURCE_NOT_FOUND, RpcError.INVALID_PARAMS)


class _Reference(msgspec.Struct):
    type: str
    name: str = ""
    uri: str = ""


class _Params(msgspec.Struct):
    name: str = ""
    uri: str = ""
    arguments: dict[str, Any] | None = None
    ref: _Reference | None = None
    argument: dict[str, Any] | None = None
    context: dict[str, Any] | None = None

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Catalog:
    """Owns one model's last listings. They only route requests: a client's listing is always fetched anew."""

    def __init__(
        self,
        servers: Callable[[], Mapping[str, "ServerConnection"]],
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self._all_servers = servers
        self._limits = limits
        self._on_change = on_change
        self._listings: dict[str, Listing] = {}  # by method
        self._failures: dict[str, dict[str, str]] = {}  # by method, then by server

    def errors(self) -> dict[str, str]:
        errors = {
            f"{server} {method}": cause
            for method, causes in self._failures.items()
            for server, cause in causes.items()
        }
        for name, servers in self._listings[PROMPTS].shared.items() if PROMPTS in self._listings else ():
            errors[f"prompt {name}"] = _prompt_clash(name, servers)
        return errors

    async def answer(self, method: str, body: bytes, asker: Asker, *, modern: bool) -> dict[str, Any]:
        if METHODS[method].items:
            return {METHODS[method].items: (await self._fetch(method)).items}
        try:
            params = msgspec.json.decode(body or b"{}", type=_Params)
        except ValueError as error:
            raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {error}") from error
        try:
            async with asyncio.timeout(self._limits.tool_timeout):
                if method == "resources/read":
                    result = await self._read(params.uri, asker, modern)
                elif method == "prompts/get":
                    server, name = await self._prompt(params.name)
                    asked = {"name": name, **params.given("arguments")}
                    result = await server.request(method, asked, asker, size=len(body))
                else:
                    result = await self._complete(params, len(body))
        except TimeoutError:
            message = f"{method} had no answer within limits.tool_timeout ({self._limits.tool_timeout:g} s)"
            raise DeadlineExceeded(message, phase=Phase.RUNNING) from None
        if reason := asker.final(result):
            raise RpcError(RpcError.INVALID_REQUEST, f"this cannot be relayed: {reason}")
        return result

    def _servers(self, capability: str) -> dict[str, "ServerConnection"]:
        return {
            label: server
            for label, server in self._all_servers().items()
            if capability in server.capabilities
        }

    async def _fetch(self, method: str) -> Listing:
        """A server that fails keeps its last items, and fails the listing only if no server has any."""
        kind, servers = METHODS[method].items, self._servers(METHODS[method].capability)
        outcomes = await asyncio.gather(*(self._list(server, method) for server in servers.values()))
        earlier = self._listings[method].sources if method in self._listings else {}
        sources, failures = {}, {}
        for (label, server), outcome in zip(servers.items(), outcomes, strict=True):
            if not isinstance(outcome, Refusal):
                sources[label] = server.definition.prefix, outcome
                continue
            failures[label] = outcome
            if label in earlier:
                sources[label] = earlier[label]
        errors_before = self.errors()
        self._failures[method] = {label: str(error) for label, error in failures.items()}
        if method not in self._listings or sources != earlier:
            self._listings[method] = Listing(kind, sources)
        if self.errors() != errors_before:
            self._on_change()
        if failures and not sources:
            raise next(iter(failures.values()))
        return self._listings[method]

    async def _list(self, server: "ServerConnection", method: str) -> list[Any] | Refusal:
        seconds = self._limits.tool_start_timeout
        if not server.is_connected:
            return Unavailable(f"MCP server {server.name} is restarting: {server.error}")
        try:
            async with asyncio.timeout(seconds):
                return await server.list_all(method, METHODS[method].items)
        except TimeoutError:
            return DeadlineExceeded(f"MCP server {server.name} gave no list within {seconds:g} s")
        except Refusal as error:
            lacks_method = isinstance(error, RpcError) and error.rpc_code == RpcError.UNKNOWN_METHOD
            return [] if lacks_method else error

    async def _listing_with(self, method: str, name: str) -> Listing:
        """The last one if it has this name, or else a new one."""
        known = self._listings.get(method)
        if known is not None and (name in known.targets or name in known.shared):
            return known
        return await self._fetch(method)

    async def _prompt(self, name: str) -> tuple["ServerConnection", str]:
        listing = await self._listing_with(PROMPTS, name)
        if name in listing.shared:
            raise RpcError(RpcError.INVALID_PARAMS, _prompt_clash(name, listing.shared[name]))
        target, servers = listing.targets.get(name), self._servers("prompts")
        if target is None or target.server not in servers:
            raise RpcError(RpcError.INVALID_PARAMS, f"Unknown prompt: {name[:200]}")
        return servers[target.server], target.name

    async def _complete(self, params: _Params, size: int) -> dict[str, Any]:
        reference = params.ref
        if (
            reference is None
            or params.argument is None
            or reference.type not in ("ref/prompt", "ref/resource")
        ):
            raise RpcError(RpcError.INVALID_PARAMS, 'Invalid params: give "ref" and "argument"')
        server: ServerConnection | None
        if reference.type == "ref/prompt":
            server, name = await self._prompt(reference.name)
            own = {"type": reference.type, "name": name}
        else:
            target = (await self._listing_with(TEMPLATES, reference.uri)).targets.get(reference.uri)
            server = self._servers("resources").get(target.server) if target else None
            own = {"type": reference.type, "uri": target.name if target else ""}
        if server is None or "completions" not in server.capabilities:
            return {"completion": {"values": []}}
        asked = {"ref": own, **params.given("argument", "context")}
        return await server.request("completion/complete", asked, Asker(), size=size)

    async def _read(self, uri: str, asker: Asker, modern: bool) -> dict[str, Any]:
        """Reading changes nothing, so where the owner is in doubt each server is asked in turn."""
        failure: Refusal | None = None
        said = ""
        for label, own_uri in await self._readers(uri):
            if (server := self._all_servers().get(label)) is None:
                continue
            try:
                result = await server.request("resources/read", {"uri": own_uri}, asker, size=len(uri))
            except Refusal as error:
                if isinstance(error, RpcError) and error.rpc_code in _NOT_FOUND_CODES:
                    said = said or f" ({str(error)[:300]})"
                else:
                    failure = failure or error
                continue
            for content in result["contents"] if isinstance(result.get("contents"), list) else ():
                if isinstance(content, dict) and content.get("uri") == own_uri:
                    content["uri"] = uri
            return result
        code = RpcError.INVALID_PARAMS if modern else RpcError.RESOURCE_NOT_FOUND
        raise failure or RpcError(code, f"Resource not found{said}", data={"uri": uri})

    async def _readers(self, uri: str) -> list[Target]:
        """The server that the URI names, or last linked to it, or lists it. Else all, by their templates."""
        servers = self._servers("resources")
        if (named := split_qualified(uri)) and named.server in servers:
            return [named]
        if len(servers) <= 1:
            return [Target(label, uri) for label in servers]
        linked = {
            label: at for label, server in servers.items() if (at := server.links.given_at(uri)) is not None
        }
        if linked:
            return [Target(max(linked, key=linked.__getitem__), uri)]
        templates: Mapping[str, Target] = {}
        with suppress(DeadlineExceeded, Unavailable, BackendFailed):  # a server may read what it cannot list
            listing = await self._listing_with(RESOURCES, uri)
            if uri in listing.shared:
                choices = " or ".join(qualified(label, uri) for label in listing.shared[uri])
                raise RpcError(RpcError.INVALID_PARAMS, f"several servers have this resource; read {choices}")
            if uri in listing.targets:
                return [listing.targets[uri]]
            templates = (await self._fetch(TEMPLATES)).targets
        fitting = [
            label for label, template in templates.values() if uri.startswith(template.partition("{")[0])
        ]
        return [Target(label, uri) for label in dict.fromkeys([*fitting, *servers])]


def _prompt_clash(name: str, servers: list[str]) -> str:
    return f'the prompt {name[:200]} is offered by {" and ".join(servers)}; give one of them a "prefix"'
