"""Answers the MCP methods that are not for tools, by finding the server that each request is for."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from hostler_common.apis.mcp import METHODS
from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, DeadlineExceeded, Phase, RequestError, RpcError, Unavailable
from hostler_node.tools.catalog.listing import ItemListing, ItemOnServer, qualified, split_qualified
from hostler_node.tools.client_context import ClientContext

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection

PROMPTS, RESOURCES, TEMPLATES = "prompts/list", "resources/list", "resources/templates/list"

MAX_LISTINGS = 100  # one that is dropped is fetched again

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
    """Owns one model's last listings. They only route requests: a client's listing is always fetched anew.

    An HTTP server has a session for each owner, so with one, each owner has listings of their own.
    """

    def __init__(
        self,
        servers: Callable[[], Mapping[str, "ServerConnection"]],
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self._all_servers = servers
        self._limits = limits
        self._on_change = on_change
        self._listings: dict[tuple[str, str], ItemListing] = {}  # by method and owner
        self._shared_prompts: Mapping[str, list[str]] = {}
        self._failures: dict[str, dict[str, str]] = {}  # by method, then by server

    def errors(self) -> dict[str, str]:
        errors = {
            f"{server} {method}": cause
            for method, causes in self._failures.items()
            for server, cause in causes.items()
        }
        for name, servers in self._shared_prompts.items():
            errors[f"prompt {name}"] = _prompt_clash(name, servers)
        return errors

    async def answer(
        self, method: str, body: bytes, context: ClientContext, *, modern: bool
    ) -> dict[str, Any]:
        if METHODS[method].items:
            return {METHODS[method].items: (await self._fetch(method, context.owner)).items}
        try:
            params = msgspec.json.decode(body or b"{}", type=_Params)
        except ValueError as error:
            raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {error}") from error
        try:
            async with asyncio.timeout(self._limits.tool_timeout):
                if method == "resources/read":
                    result = await self._read(params.uri, context, modern)
                elif method == "prompts/get":
                    server, name = await self._prompt(params.name, context.owner)
                    asked = {"name": name, **params.given("arguments")}
                    result = await server.request(method, asked, context, size=len(body))
                else:
                    result = await self._complete(params, context.owner, len(body))
        except TimeoutError:
            message = f"{method} had no answer within limits.tool_timeout ({self._limits.tool_timeout:g} s)"
            raise DeadlineExceeded(message, phase=Phase.RUNNING) from None
        if reason := context.prepare_result(result):
            raise RpcError(RpcError.INVALID_REQUEST, f"this cannot be relayed: {reason}")
        return result

    def _servers(self, capability: str) -> dict[str, "ServerConnection"]:
        return {
            label: server
            for label, server in self._all_servers().items()
            if capability in server.capabilities
        }

    async def _fetch(self, method: str, owner: str) -> ItemListing:
        """Lists items from every server.

        A server that fails keeps its last items, and fails the listing only if no server has any.
        """
        kind, servers = METHODS[method].items, self._servers(METHODS[method].capability)
        outcomes = await asyncio.gather(*(self._list(server, method, owner) for server in servers.values()))
        key = self._key(method, owner)
        listing = self._listings.pop(key, None)
        earlier = listing.sources if listing else {}
        sources, failures = {}, {}
        for (label, server), outcome in zip(servers.items(), outcomes, strict=True):
            if not isinstance(outcome, RequestError):
                sources[label] = server.definition.prefix, outcome
                continue
            failures[label] = outcome
            if label in earlier:
                sources[label] = earlier[label]
        errors_before = self.errors()
        self._failures[method] = {label: _public_text(error) for label, error in failures.items()}
        self._listings[key] = listing = (
            listing if listing and sources == earlier else ItemListing(kind, sources)
        )
        if len(self._listings) > MAX_LISTINGS:
            del self._listings[next(iter(self._listings))]
        if method == PROMPTS:
            self._shared_prompts = listing.shared
        if self.errors() != errors_before:
            self._on_change()
        if failures and not sources:
            raise next(iter(failures.values()))
        return listing

    def _key(self, method: str, owner: str) -> tuple[str, str]:
        has_sessions = any(server.definition.url for server in self._all_servers().values())
        return method, owner if has_sessions else ""

    async def _list(self, server: "ServerConnection", method: str, owner: str) -> list[Any] | RequestError:
        seconds = self._limits.tool_start_timeout
        if not server.is_connected:
            return Unavailable(f"MCP server {server.name} is restarting: {server.error}")
        try:
            async with asyncio.timeout(seconds):
                return await server.list_all(method, METHODS[method].items, owner)
        except TimeoutError:
            return DeadlineExceeded(f"MCP server {server.name} gave no list within {seconds:g} s")
        except RequestError as error:
            lacks_method = isinstance(error, RpcError) and error.rpc_code == RpcError.UNKNOWN_METHOD
            return [] if lacks_method else error

    async def _listing_with(self, method: str, name: str, owner: str) -> ItemListing:
        """Returns the last listing if it has this name, or else a new one."""
        known = self._listings.get(self._key(method, owner))
        if known is not None and (name in known.targets or name in known.shared):
            return known
        return await self._fetch(method, owner)

    async def _prompt(self, name: str, owner: str) -> tuple["ServerConnection", str]:
        listing = await self._listing_with(PROMPTS, name, owner)
        if name in listing.shared:
            raise RpcError(RpcError.INVALID_PARAMS, _prompt_clash(name, listing.shared[name]))
        target, servers = listing.targets.get(name), self._servers("prompts")
        if target is None or target.server not in servers:
            raise RpcError(RpcError.INVALID_PARAMS, f"Unknown prompt: {name[:200]}")
        return servers[target.server], target.name

    async def _complete(self, params: _Params, owner: str, size: int) -> dict[str, Any]:
        reference = params.ref
        if (
            reference is None
            or params.argument is None
            or reference.type not in ("ref/prompt", "ref/resource")
        ):
            raise RpcError(RpcError.INVALID_PARAMS, 'Invalid params: give "ref" and "argument"')
        server: ServerConnection | None
        if reference.type == "ref/prompt":
            server, name = await self._prompt(reference.name, owner)
            own = {"type": reference.type, "name": name}
        else:
            target = (await self._listing_with(TEMPLATES, reference.uri, owner)).targets.get(reference.uri)
            server = self._servers("resources").get(target.server) if target else None
            own = {"type": reference.type, "uri": target.name if target else ""}
        if server is None or "completions" not in server.capabilities:
            return {"completion": {"values": []}}
        asked = {"ref": own, **params.given("argument", "context")}
        return await server.request("completion/complete", asked, ClientContext(owner), size=size)

    async def _read(self, uri: str, context: ClientContext, modern: bool) -> dict[str, Any]:
        code = RpcError.INVALID_PARAMS if modern else RpcError.RESOURCE_NOT_FOUND
        target = await self._reader(uri, context.owner)
        if target is None or (server := self._all_servers().get(target.server)) is None:
            remedy = f"to ask one server for what it does not list, read {qualified('SERVER', 'URI')}"
            raise RpcError(code, f"Resource not found; {remedy}", data={"uri": uri})
        try:
            result = await server.request("resources/read", {"uri": target.name}, context, size=len(uri))
        except RpcError as error:
            if error.rpc_code not in _NOT_FOUND_CODES:
                raise
            raise RpcError(code, f"Resource not found ({str(error)[:300]})", data={"uri": uri}) from None
        for content in result["contents"] if isinstance(result.get("contents"), list) else ():
            if isinstance(content, dict) and content.get("uri") == target.name:
                content["uri"] = uri
        return result

    async def _reader(self, uri: str, owner: str) -> ItemOnServer | None:
        """Finds the one server that may be asked for a URI, as a URI may hold its sender's words.

        In order: the one that it names, that lists it, that linked this owner to it, or whose template fits.
        """
        servers = self._servers("resources")
        if (named := split_qualified(uri)) and named.server in servers:
            return named
        if len(servers) == 1:
            return ItemOnServer(next(iter(servers)), uri)
        links = {label: server.links.given_at(owner, uri) for label, server in servers.items()}
        linked = sorted((at, label) for label, at in links.items() if at is not None)
        listing = ItemListing("resources", {})
        with suppress(DeadlineExceeded, Unavailable, BackendFailed):  # a server may read what it cannot list
            listing = await self._listing_with(RESOURCES, uri, owner)
        if uri in listing.targets:
            return listing.targets[uri]
        candidates = listing.shared.get(uri)
        linked_to = [label for _, label in linked if candidates is None or label in candidates]
        candidates = linked_to[-1:] or candidates or (await self._fetch(TEMPLATES, owner)).servers_for(uri)
        if len(candidates) > 1:
            choices = " or ".join(qualified(label, uri) for label in candidates)
            raise RpcError(RpcError.INVALID_PARAMS, f"several servers have this resource; read {choices}")
        return ItemOnServer(candidates[0], uri) if candidates else None


def _public_text(error: RequestError) -> str:
    """Describes an error for status, without the server's own message, which may repeat a key's request."""
    return f"answered with the JSON-RPC error {error.rpc_code}" if isinstance(error, RpcError) else str(error)


def _prompt_clash(name: str, servers: list[str]) -> str:
    return f'the prompt {name[:200]} is offered by {" and ".join(servers)}; give one of them a "prefix"'
