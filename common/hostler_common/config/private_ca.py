"""The master's own certificate authority for HTTPS, in the folder `server.tls.private_ca`. It blocks."""

import secrets
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock

from hostler_common.config.authority import CURVE, Authority, key_pem
from hostler_common.config.certificates import server_context
from hostler_common.config.private_files import write_private
from hostler_common.config.settings import Config
from hostler_common.config.this_host import host_names, interfaces
from hostler_common.errors import ConfigError, Problem

# Every client would have to be given a new authority by hand, so it outlasts the host.
AUTHORITY_LIFETIME = timedelta(days=50 * 365)
CERTIFICATE_LIFETIME = timedelta(days=90)
CLOCK_SKEW = timedelta(days=1)

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_START_AGAIN = "to make a new one, delete that folder; every client must then be given the new ca.pem"


def open_authority(config: Config) -> Authority:
    """Makes it if there is none. Raises ConfigError."""
    assert config.server.tls is not None and config.ca_file is not None
    ca_file, key_file = config.ca_file, config.ca_file.with_name("ca-key.pem")
    with _as_config_error(config):
        ca_file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(ca_file.with_name(".lock")):  # masters may share the folder, and start together
            if not ca_file.exists():
                _create(config, ca_file, key_file)
        key = load_pem_private_key(key_file.read_bytes(), None)
        certificate = x509.load_pem_x509_certificate(ca_file.read_bytes())
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the two files do not belong together")
        authority = Authority(key, certificate)
        missing = [name for name in config.server.tls.names if name not in authority.names]
    if missing:
        message = f"the authority in {ca_file.parent} does not cover {', '.join(missing)}; {_START_AGAIN}"
        raise ConfigError([Problem(str(config.file), "server.tls.names", message)])
    return authority


def new_context(config: Config, authority: Authority, now: datetime) -> ssl.SSLContext:
    """Has a new certificate for all of the authority's names. Raises ConfigError."""
    assert config.ca_file is not None
    pair = authority.issue(authority.names, (now - CLOCK_SKEW, now + CERTIFICATE_LIFETIME))
    with _as_config_error(config), tempfile.TemporaryDirectory(dir=config.ca_file.parent) as folder:
        (file := Path(folder, "server.pem")).write_bytes(pair.key + pair.chain)  # `ssl` reads only files
        return server_context(file)


def _create(config: Config, ca_file: Path, key_file: Path) -> None:
    assert config.server.tls is not None
    own = config.server.tls.names or [*(str(each.ip) for each in interfaces()), *host_names()]
    names = list(dict.fromkeys([*own, config.server.bind.from_this_host.host, *_LOOPBACK]))
    key, now = ec.generate_private_key(CURVE), datetime.now(UTC)
    title = f"Hostler CA {secrets.token_hex(4)}"  # a client may trust several, and finds each by its title
    authority = Authority.create(key, title, names, (now - CLOCK_SKEW, now + AUTHORITY_LIFETIME))
    write_private(key_file, key_pem(key))
    write_private(ca_file, authority.pem)
    ca_file.chmod(0o644)


@contextmanager
def _as_config_error(config: Config) -> Iterator[None]:
    assert config.ca_file is not None
    try:
        yield
    except (OSError, ValueError, TypeError, x509.ExtensionNotFound) as error:
        if isinstance(error, OSError):
            message = f"cannot use {error.filename or config.ca_file.parent} ({error.strerror}); check it"
        else:
            message = f"{config.ca_file.parent} holds no authority that Hostler made; {_START_AGAIN}"
        raise ConfigError([Problem(str(config.file), "server.tls.private_ca", message)]) from None
