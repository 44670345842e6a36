"""Reads the TLS files that the config names, and refuses those that could not serve. It blocks."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem


class KeyPair(NamedTuple):
    """A private key and its certificate chain, both in PEM format."""

    key: bytes
    chain: bytes


@dataclass(frozen=True)
class Certificates:
    """What the files held when they were read. Only a reload brings a later edit into use."""

    http: ssl.SSLContext | None = field(default=None, compare=False)
    route: KeyPair | None = field(default=None, repr=False)  # a master's, or a node's for a proxy that asks
    route_authority: bytes | None = field(default=None, repr=False)
    http_chain: bytes = field(default=b"", repr=False)  # by which a reload notices a renewal


def read_certificates(config: Config) -> Certificates:
    """Reads the TLS files that this role uses. Raises ConfigError."""
    role, http, http_chain, route, authority = config.cluster.role, None, b"", None, None
    if (tls := config.server.tls) and tls.cert_file and role != "node":
        with _as_config_error(config, "server.tls"):
            http_chain, http = tls.cert_file.read_bytes(), server_context(tls.cert_file, tls.key_file)
    if (route_tls := config.cluster.tls) and role != "standalone":
        if route_tls.ca_file:
            with _as_config_error(config, "cluster.tls.ca_file"):
                ssl.create_default_context(cafile=route_tls.ca_file)
                authority = route_tls.ca_file.read_bytes()
        if route_tls.cert_file and route_tls.key_file:
            with _as_config_error(config, "cluster.tls"):
                server_context(route_tls.cert_file, route_tls.key_file)  # gRPC would not say what is wrong
                route = KeyPair(route_tls.key_file.read_bytes(), route_tls.cert_file.read_bytes())
    return Certificates(http, route, authority, http_chain)


def server_context(cert_file: Path, key_file: Path | None = None) -> ssl.SSLContext:
    """Builds a server's TLS context. Raises OSError."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert_file, key_file, password="")  # or OpenSSL would prompt for one
    return context


def renewable_context(current: Callable[[], ssl.SSLContext | None]) -> ssl.SSLContext:
    """Returns a listener's context that switches to the `current` one at each handshake."""

    def use_current(connection: Any, *_: object) -> None:
        connection.context = current()

    context = current()
    assert context is not None
    context.sni_callback = use_current
    return context


@contextmanager
def _as_config_error(config: Config, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, ssl.SSLError):
            message = f"cannot be read ({error.strerror}); check the paths and their permissions"
        elif key.endswith("ca_file"):
            message = "holds no certificate; give the authority's, in PEM format"
        elif error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            message = "key_file is not the key of cert_file; replace both together"
        else:
            cause = error.reason or "not PEM"
            message = f"cannot be used ({cause}); give a PEM certificate, and its PEM key with no password"
        raise ConfigError([Problem(str(config.file), key, message)]) from error
