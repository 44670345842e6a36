"""The addresses and names by which others may reach this host. It blocks."""

import re
import socket
from ipaddress import IPv4Interface

import psutil

from hostler_common.config.values import DNS_NAME

_LOCAL_BRIDGES = ("docker", "br-", "virbr", "cni", "lxc", "lxd", "podman")


def interfaces() -> list[IPv4Interface]:
    """Returns this host's IPv4 interfaces. Those that other hosts can most likely reach come first."""
    links, found = psutil.net_if_stats(), []
    for name, addresses in psutil.net_if_addrs().items():
        for each in (each for each in addresses if each.family == socket.AF_INET):
            interface = IPv4Interface(f"{each.address}/{each.netmask or 32}")
            is_up = name not in links or links[name].isup
            if is_up and not (interface.is_loopback or interface.is_link_local):
                found.append((name.startswith(_LOCAL_BRIDGES), interface.ip.is_global, interface))
    return [interface for *_, interface in sorted(found, key=lambda each: each[:2])]


def host_names() -> list[str]:
    """Returns those of this host's names that a certificate can hold."""
    names = dict.fromkeys(name.lower() for name in (socket.gethostname(), socket.getfqdn()))
    return [name for name in names if re.fullmatch(DNS_NAME, name)]
