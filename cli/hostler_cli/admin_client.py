"""The command's connection to a master."""

import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2

from hostler_common.apis import mcp
from hostler_common.config.credentials import secret_from_environment
from hostler_common.errors import BadRequest, ConfigError, RequestError, Unauthorized, Unavailable

if TYPE_CHECKING:
    from hostler_common.config.settings import Config

DEFAULT_URL = "http://127.0.0.1:8080"
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes for a wrong host name and a wrong IP address.


class AdminClient:
    def __init__(self, url: str, *keys: str, ca_file: Path | None = None, own_ca: Path | None = None) -> None:
        """Keys are tried in turn, as a config that has not been reloaded yet may list a new one first."""
        self.url = url.rstrip("/") if "://" in url else f"http://{url}"
        self.config: Config | None = None  # the master's own, if the URL was taken from it
        self._keys: Sequence[str] = keys or [""]
        if not all(key.isascii() and key.isprintable() for key in keys):
            raise BadRequest("the admin key must be printable ASCII")
        # Loading the usual authorities takes 30 ms, and plain HTTP has no use for them.
        trust = _trust(ca_file, own_ca) if ca_file or not self.url.startswith("http:") else False
        # The master bounds every wait, and a load may take many minutes.
        self._http = httpx2.Client(timeout=httpx2.Timeout(10, read=None), verify=trust)

    @classmethod
    def find(cls, url: str | None, config_file: Path | None, ca_file: Path | None) -> "AdminClient":
        """Finds the master to talk to. The flag and the environment win over the config file."""
        key = secret_from_environment("ADMIN_TOKEN", os.environ) or ""
        if config_file is None:
            return cls(url or DEFAULT_URL, key, ca_file=ca_file)
        from hostler_common.config.file import read_config

        findings = read_config(config_file)
        if (config := findings.config) is None:
            raise ConfigError(findings.problems)
        own_url = f"{config.scheme}://{config.server.bind.from_this_host}"
        client = cls(url or own_url, *config.auth.admin_keys or [key], ca_file=ca_file, own_ca=config.ca_file)
        client.config = None if url else config
        return client

    def get(self, route: str, **query: object) -> Any:
        return self.request("GET", f"/router/v1/{route}", params=_given(query))

    def post(self, route: str, **body: Any) -> Any:
        return self.request("POST", f"/router/v1/{route}", json=_given(body))

    def mcp(self, model: str, method: str, **params: Any) -> Any:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.request("POST", mcp.PATH, params={"model": model}, json=message)["result"]

    def request(self, method: str, path: str, **options: Any) -> Any:
        try:
            for key in self._keys:
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                response = self._http.request(method, self.url + path, headers=headers, **options)
                if response.status_code != 401:
                    break
            body = response.json()
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unavailable(f"cannot reach {self.url} ({error}); {self._remedy(error)}") from error
        except UnicodeEncodeError:
            raise BadRequest("an argument is not valid text in this terminal's encoding") from None
        except ValueError as error:
            raise Unavailable(f"{self.url} is not a Hostler master; give --url or --config") from error
        if isinstance(body, dict) and isinstance(refusal := body.get("error"), dict):
            if response.status_code == 401:
                cause = refusal.get("message") if key else "no key was given"
                raise Unauthorized(
                    f"{cause}\nThe command takes its key from HOSTLER_ADMIN_TOKEN or --config."
                )
            raise RequestError(str(refusal.get("message")))
        if response.is_error:
            raise Unavailable(f"{self.url} answered {response.status_code}; is it a Hostler master?")
        return body

    def _remedy(self, error: BaseException) -> str:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            is_plain = self.url.startswith("http:") and not isinstance(error, httpx2.ConnectError)
            return "give --url or --config" + (", with https:// if it has server.tls" if is_plain else "")
        if cause.verify_code in _NAME_MISMATCHES:
            return "give --url with a name that its certificate holds"
        return "to trust a private CA, give --ca-file or HOSTLER_CA_FILE"


def _trust(ca_file: Path | None, own_ca: Path | None) -> ssl.SSLContext:
    """Trusts the master's own CA beside the usual ones, as the URL may be a proxy's."""
    try:
        if ca_file is not None:
            return ssl.create_default_context(cafile=ca_file)
        context = httpx2.create_ssl_context()
        if own_ca is not None and own_ca.exists():
            context.load_verify_locations(own_ca)
        return context
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadRequest(
            f"{'--ca-file: ' if ca_file else ''}cannot use {ca_file or own_ca}: {cause}"
        ) from error


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
