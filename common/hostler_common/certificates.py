"""Reads the TLS files that the config names, and refuses those that could not serve. Blocking."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hostler_common.config import Config, ServerTls
from hostler_common.errors import ConfigError, Problem


@dataclass(frozen=True)
class Certificates:
    """What the files held when they were read. Only a reload brings a later edit into use."""

    http: ssl.SSLContext | None = field(default=None, compare=False)
    http_chain: bytes | None = None  # tells a renewed certificate from the same one
    route_chain: bytes | None = None
    route_key: bytes | None = field(default=None, repr=False)
    route_authority: bytes | None = None


def read_certificates(config: Config) -> Certificates:
    """Raises ConfigError."""
    role, http, http_chain = config.cluster.role, None, None
    if (tls := config.server.tls) and tls.cert_file and role != "node":
        with _blaming(config, "server.tls"):
            http, http_chain = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), tls.cert_file.read_bytes()
            _load_pair(http, tls)
    if (route := config.cluster.tls) is None or role == "standalone":
        return Certificates(http, http_chain)
    # gRPC would report a bad file only as a failed handshake, so the files are tried here first.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trial.set_ciphers("DEFAULT:@SECLEVEL=0")  # which keys are strong enough is for gRPC to say
    if route.ca_file and role == "node":
        with _blaming(config, "cluster.tls.ca_file"):
            trial.load_verify_locations(route.ca_file)
    with _blaming(config, "cluster.tls"):
        _load_pair(trial, route)
        files = (route.cert_file, route.key_file, route.ca_file)
        return Certificates(http, http_chain, *(file.read_bytes() if file else None for file in files))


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
