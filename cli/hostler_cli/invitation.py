"""How other hosts reach this master: the line that `hostler init --master` prints, and the clients' URL."""

import re
import shlex
import socket
from collections.abc import Iterator
from ipaddress import IPv4Network

from hostler_common.config.credentials import peer_is_allowed
from hostler_common.config.settings import Config, Server
from hostler_common.config.this_host import interfaces
from hostler_common.config.values import Address

_EVERYWHERE = ("0.0.0.0", "::")
_SHARED_SPACE = IPv4Network("100.64.0.0/10")  # Tailscale gives each host a /32 of it


def invitation(config: Config) -> Iterator[str]:
    """Lines for the admin of a master. One of them holds the cluster token."""
    bind = config.route_bind
    is_everywhere = bind.host in _EVERYWHERE
    own = [str(interface.ip) for interface in interfaces()] or [socket.gethostname()]
    first, *others = own if is_everywhere else [bind.host]
    words = ["hostler", "join", str(Address(first, bind.port)), "--token", config.cluster.token[0]]
    yield "Once it is serving, run this on each other host:"
    yield f"  {shlex.join(words)}"
    if others:
        yield f"This host is also at {', '.join(others)}; use the address that they can reach."
    if bind.is_loopback:
        yield "Other hosts cannot reach that address; set server.bind to 0.0.0.0:8080 first."
    elif is_everywhere and not peer_is_allowed(first, config.server.allowed_cidrs):
        yield f"{first} is outside server.allowed_cidrs; add the other hosts' addresses there first."


def url_for_others(config: Config) -> str | None:
    """Returns the URL for other hosts, if the master listens on every address.

    With TLS, clients need a name that its certificate holds.
    """
    bind, tls = config.server.bind, config.server.tls
    if bind.host not in _EVERYWHERE or (tls and not config.ca_file):
        return None
    own = (str(interface.ip) for interface in interfaces())
    hosts = [host for host in own if peer_is_allowed(host, config.server.allowed_cidrs)]
    if tls and config.ca_file:
        from hostler_common.config.authority import names_in

        covered = names_in(config.ca_file.read_bytes())
        names = [name for name in covered if re.search("[a-z]", name) and name != "localhost"]
        hosts = tls.names or [host for host in hosts if host in covered] or names
    return f"{config.scheme}://{Address(hosts[0], bind.port)}" if hosts else None


def networks_to_admit() -> list[str]:
    """Returns the default networks, and any other private network that this host is on."""
    networks = Server().allowed_cidrs
    for interface in interfaces():
        if not interface.ip.is_global and not peer_is_allowed(str(interface.ip), networks):
            own = _SHARED_SPACE if interface.ip in _SHARED_SPACE else interface.network
            networks = networks if own.is_global else [*networks, own]
    return list(map(str, networks))
