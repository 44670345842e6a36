"""Reads the TLS files that the config names, and refuses those that could not serve. Blocking."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hostler_common.config import Config, ServerTls
from hostler_common.errors import ConfigError, Problem


@dataclass(frozen=True)
class Certificates:
    """What the files held when they were read. Only a reload brings a later edit into use."""

    http: ssl.SSLContext | None = field(default=None, compare=False)
    route: ssl.SSLContext | None = field(default=None, compare=False)  # to listen, or to dial
    contents: tuple[bytes, ...] = field(default=(), repr=False)  # by which a reload notices a renewal


def read_certificates(config: Config) -> Certificates:
    """Raises ConfigError."""
    role, http, route, contents = config.cluster.role, None, None, []
    if (tls := config.server.tls) and tls.cert_file and role != "node":
        with _blaming(config, "server.tls"):
            http = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            contents.append(tls.cert_file.read_bytes())
            _load_pair(http, tls)
    if (route_tls := config.cluster.tls) and role != "standalone":
        # Not a default context, whose stricter checks would refuse certificates that gRPC has always taken.
        route = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if role == "node" else ssl.PROTOCOL_TLS_SERVER)
        route.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        route.set_alpn_protocols(["h2"])
        route.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if role == "node":
            with _blaming(config, "cluster.tls.ca_file"):
                route.load_verify_locations(route_tls.ca_file or _public_authorities())
        with _blaming(config, "cluster.tls"):
            _load_pair(route, route_tls)
            contents += [file.read_bytes() for file in (route_tls.cert_file, route_tls.ca_file) if file]
    return Certificates(http, route, tuple(contents))


def renewable_context(current: Callable[[], ssl.SSLContext | None]) -> ssl.SSLContext:
    """For a listener. Each handshake switches to the `current` context, whether or not it names a server."""

    def use_current(connection: Any, *_: object) -> None:
        connection.context = current()

    context = current()
    assert context is not None
    context.sni_callback = use_current
    return context


def _public_authorities() -> str:
    """Mozilla's, unless gRPC's variable names others."""
    import certifi

    return os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or certifi.where()


def _load_pair(context: ssl.SSLContext, tls: ServerTls) -> None:
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # or OpenSSL would prompt for one


@contextmanager
def _blaming(config: Config, key: str) -> Iterator[None]:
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
