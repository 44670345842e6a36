"""Reads `cluster.store_url` as libpq does, and adds our defaults to it. No I/O."""

import re
from collections.abc import Mapping

from hostler_common.errors import StoreError

_VARIABLES = {"connect_timeout": "PGCONNECT_TIMEOUT", "options": "PGOPTIONS"}  # libpq's fallbacks
# libpq would take these without complaint, but use only the last host, and read the + as itself.
_SQLALCHEMY_SPELLINGS = re.compile(r"[?&]host=.*&host=|[?&]options=-c\+")


def connection_parameters(address: str, environment: Mapping[str, str], timeout: int) -> dict[str, str]:
    """Returns our defaults, overridden by the URL and by libpq's variables. Raises StoreError."""
    given = {key: environment[name] for key, name in _VARIABLES.items() if environment.get(name)}
    given |= _read(address.partition("://")[2])
    return {
        "client_encoding": "utf8",  # or a database made under the C locale would give bytes
        "connect_timeout": str(timeout),
        "tcp_user_timeout": str(timeout * 1000),
        **given,
    }


def time_limits(parameters: Mapping[str, str], timeout: int) -> str:
    """Returns the SQL that sets our limits for one transaction, but for those that the user has set.

    They are not sent as `options`, which PgBouncer refuses.
    """
    limits = {"statement_timeout": timeout, "idle_in_transaction_session_timeout": 10}
    return "; ".join(
        f"SET LOCAL {name} = '{seconds}s'"
        for name, seconds in limits.items()
        if not sets_option(parameters, name)
    )


def sets_option(parameters: Mapping[str, str], name: str) -> bool:
    """Returns whether the user's `options` name one of the server's settings, however it is spelled."""
    return name in parameters.get("options", "").lower().replace("-", "_")


def _read(after_scheme: str) -> dict[str, str]:
    try:
        from psycopg import Error
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise StoreError("cluster.store_url needs the postgres extra: pip install '.[postgres]'") from error
    try:
        parameters = {
            key: str(text) for key, text in conninfo_to_dict(f"postgresql://{after_scheme}").items()
        }
        if not (_is_misread(parameters) or _SQLALCHEMY_SPELLINGS.search(after_scheme)):
            return parameters
    except (Error, ValueError) as error:  # its message may quote the password
        if unknown := re.search(r'invalid URI query parameter: "(\w+)"', str(error)):
            raise StoreError(f"cluster.store_url has {unknown[1]}, which libpq does not know") from None
    raise StoreError(
        "cluster.store_url must look like postgresql://user:password@host,host/database, "
        "with an @ as %40, a / as %2F, a % as %25 and a space as %20"
    )


def _is_misread(parameters: Mapping[str, str]) -> bool:
    """Returns whether part of a password, or a port, has ended up where an error would show it."""
    hosts = parameters.get("host", "").split(",")
    return (
        not re.fullmatch(r"[\d,]*", parameters.get("port", ""))
        or any(host.count(":") == 1 or "@" in host[1:] for host in hosts if not host.startswith("/"))
        or ("@" in parameters.get("dbname", "") and "user" not in parameters)
    )
