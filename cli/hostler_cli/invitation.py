"""How other hosts reach this master: the line that `hostler init --master` prints, and the clients' URL."""

import shlex
import socket
from collections.abc import Iterator
from ipaddress import IPv4Interface, IPv4Network

import psutil

from hostler_common.config import Address, Config, Server
from hostler_common.credentials import peer_is_allowed

_EVERYWHERE = ("0.0.0.0", "::")
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "cni", "lxc", "lxd", "podman")
_SHARED_SPACE = IPv4Network("100.64.0.0/10")  # Tailscale gives each host a /32 of it


def invitation(config: Config) -> Iterator[str]:
    """Lines for the admin of a master. One of them holds the cluster token."""
    bind = config.route_bind
    is_everywhere = bind.host in _EVERYWHERE
    own = [str(interface.ip) for interface in _interfaces()] or [socket.gethostname()]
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
    """Only for a master that listens everywhere. With TLS, clients need a name that its certificate holds."""
    bind = config.server.bind
    if bind.host in _EVERYWHERE and not config.server.tls:
        for host in (str(interface.ip) for interface in _interfaces()):
            if peer_is_allowed(host, config.server.allowed_cidrs):
                return f"http://{Address(host, bind.port)}"
    return None


def networks_to_admit() -> list[str]:
    """The default ones, and any other that this host is on and that is not part of the internet."""
    networks = Server().allowed_cidrs
    for interface in _interfaces():
        if not interface.ip.is_global and not peer_is_allowed(str(interface.ip), networks):
            own = _SHARED_SPACE if interface.ip in _SHARED_SPACE else interface.network
            networks = networks if own.is_global else [*networks, own]
    return list(map(str, networks))


def _interfaces() -> list[IPv4Interface]:
    """IPv4 alone, as the HTTP listener is. Those that other hosts can most likely reach come first."""
    links, found = psutil.net_if_stats(), []
    for name, addresses in psutil.net_if_addrs().items():
        for each in (each for each in addresses if each.family == socket.AF_INET):
            interface = IPv4Interface(f"{each.address}/{each.netmask or 32}")
            if not (interface.is_loopback or interface.is_link_local) and (
                name not in links or links[name].isup
            ):
                found.append((name.startswith(_LOCAL_BRIDGES), interface.ip.is_global, interface))
    return [interface for *_, interface in sorted(found, key=lambda each: each[:2])]
