"""Where credentials come from, which are acceptable, and how they are compared."""

import hashlib
import hmac
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_address
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem

PREFIXES = ("HOSTLER_", "TENSORS_ROUTER_")
MAX_SECRET_FILE_BYTES = 16 * 1024

_PLACEHOLDER = re.compile(r"(change|replace)[-_]?me|replace[-_]with([-_].*)?|<.*>|\$\{.*\}", re.IGNORECASE)
_MADE_BY_US = re.compile(r"hostler-[a-z]+-[0-9a-f]{16,}")
_MAKE_ONE = "make one with `openssl rand -hex 24`"
_deriving = threading.Lock()


def new_key(role: str) -> str:
    return f"hostler-{role}-{secrets.token_hex(24)}"


def without_keys(text: str) -> str:
    """Redacts any Hostler key that a client has pasted in the wrong place."""
    return _MADE_BY_US.sub("[redacted]", text) if "hostler-" in text else text


def token_proof(token: str, instance: str) -> bytes:
    """Shows that a node's process holds a cluster token, without giving it to a master that lacks it."""
    return hmac.digest(token.encode(), instance.encode(), hashlib.sha256)


def derive_key(secret: str, purpose: str) -> bytes:
    """Gives 64 bytes. It takes 17 MB and tens of milliseconds, to slow the guessing of a weak secret.

    A new cluster token is wanted by the store's thread and by gRPC's. They take turns, so that the memory
    is needed only once.
    """
    with _deriving:
        return hashlib.scrypt(secret.encode(), salt=f"hostler {purpose}".encode(), n=2**14, r=8, p=1)


def matches_any(offered: bytes, keys: Iterable[bytes]) -> bool:
    """Takes the same time whichever key matches, and however nearly."""
    found = False
    for key in keys:
        found |= hmac.compare_digest(offered, key)
    return found


def peer_is_allowed(host: str, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in networks)


def secret_from_environment(name: str, environ: Mapping[str, str], *, several: bool = False) -> str | None:
    """Returns the value of HOSTLER_<name>, of its _FILE form, or of their TENSORS_ROUTER_ spellings.

    With `several`, the file may have more than one line.
    """
    for prefix in PREFIXES:
        variable = prefix + name
        value, file = environ.get(variable), environ.get(f"{variable}_FILE")
        if value and file:
            raise ConfigError([Problem("environment", variable, f"{variable}_FILE is set too; keep one")])
        if value:
            return value.strip()
        if file:
            return _read_secret(Path(file), f"{variable}_FILE", several)
    return None


def _read_secret(path: Path, variable: str, several: bool) -> str:
    try:
        usable = path.is_file() and path.stat().st_size <= MAX_SECRET_FILE_BYTES
        lines = path.read_text("utf-8-sig").strip().splitlines() if usable else []
    except (OSError, UnicodeError):
        lines = []
    if not lines or (len(lines) > 1 and not several):
        message = f"{path} must be a readable UTF-8 file of one line, at most 16 KiB"
        raise ConfigError([Problem("environment", variable, message)])
    return "\n".join(lines)


def credential_problems(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the key and the message for each credential that is unsafe, reused or missing."""
    auth, cluster = config.auth, config.cluster
    owners: dict[str, str] = {}
    for key, values in (
        ("auth.inference_keys", auth.inference_keys),
        ("auth.admin_keys", auth.admin_keys),
        ("cluster.token", cluster.token),
    ):
        for value in values:
            if _PLACEHOLDER.fullmatch(value.strip()):
                yield key, f"holds a placeholder; {_MAKE_ONE}"
            elif not re.fullmatch(r"[!-~]+", value):
                yield key, f"a key must be printable ASCII with no spaces, and not blank; {_MAKE_ONE}"
            elif value in owners:
                yield key, f"repeats a value of {owners[value]}; every credential must be distinct"
            owners.setdefault(value, key)

    if auth.oidc and _PLACEHOLDER.fullmatch(auth.oidc.client_secret.strip()):
        remedy = "give the provider's secret here or in HOSTLER_OIDC_CLIENT_SECRET"
        yield "auth.oidc.client_secret", f"holds a placeholder; {remedy}"
    if cluster.role != "standalone" and not cluster.token:
        yield "cluster.token", f"a {cluster.role} needs it; set it here or in HOSTLER_CLUSTER_TOKEN"
    if cluster.role == "node":
        return
    exposed = config.security.profile == "secure" and not config.server.bind.is_loopback
    if not auth.admin_keys and (exposed or config.mcp.enabled):
        reason = "MCP is on" if config.mcp.enabled else "server.bind is not loopback"
        yield "auth.admin_keys", f"{reason}, which needs an admin key; add one or set HOSTLER_ADMIN_TOKEN"
    if exposed and not (auth.inference_keys or auth.oidc):
        yield "auth.inference_keys", "server.bind is not loopback; add a key or set HOSTLER_INFERENCE_TOKEN"
