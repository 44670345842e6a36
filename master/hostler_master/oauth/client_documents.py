"""Fetches the metadata of an MCP client whose ID is a URL. Anyone can choose that URL."""

import socket
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from hostler_common.errors import BadRequest
from hostler_master.oauth.tls import tls_context

MAX_BYTES = 16 * 1024
TIMEOUT_SECONDS = 5

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


class ClientDocument(msgspec.Struct):
    client_id: str
    client_name: str
    redirect_uris: list[str]


def is_public(host: str) -> bool:
    """Returns whether an IP address is on the internet, as is any IPv4 address that it stands for."""
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        inner = (
            ip_address(int(address) % 2**32)
            if address in _NAT64
            else address.ipv4_mapped or address.sixtofour
        )
        return is_public(str(inner)) if inner else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


async def fetch_client_document(client_id: str) -> ClientDocument:
    """Raises BadRequest, with words that tell nothing of the network behind the master."""
    try:
        url = URL(client_id, encoded=True)
        if (
            url.scheme != "https"
            or url.user
            or url.fragment
            or url.path == "/"
            or {".", ".."} & set(url.parts)
        ):
            raise BadRequest("a client ID that is a URL must be HTTPS, with a path and no login or fragment")
        document = msgspec.json.decode(await _get(url), type=ClientDocument)
    except (aiohttp.ClientError, OSError, ValueError, RecursionError):
        raise BadRequest(
            "the client's metadata cannot be fetched from a public address; if this router has no way to "
            "the internet, an admin can set auth.oidc.client_documents to false"
        ) from None
    if document.client_id != client_id:
        raise BadRequest("the client's metadata is for another client ID")
    return document


async def _get(url: URL) -> bytes:
    """It follows no redirect and uses no proxy, so the one address that is checked is the one dialled."""
    connector = aiohttp.TCPConnector(ssl=await tls_context(), socket_factory=_socket_to_public_address)
    timeout = aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    async with (
        aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as session,
        session.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as response,
    ):
        body = b""
        async for chunk in response.content.iter_any():
            if len(body := body + chunk) > MAX_BYTES:
                raise BadRequest(f"the client's metadata is over {MAX_BYTES // 1024} KiB")
        if response.status != 200:
            raise BadRequest(f"the client's metadata was answered with HTTP {response.status}")
        return body


def _socket_to_public_address(address: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, _, (host, *_) = address
    if not is_public(host):
        raise PermissionError("the address is not public")
    return socket.socket(family, kind, protocol)
