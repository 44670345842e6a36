"""The command's connection to a master."""

import os
from pathlib import Path
from typing import Any

import httpx

from hostler_common.config_file import read_config
from hostler_common.credentials import secret_from_environment
from hostler_common.errors import BadRequest, ConfigError, Refusal, Unavailable

DEFAULT_URL = "http://127.0.0.1:8080"


class AdminClient:
    def __init__(self, url: str, key: str) -> None:
        self.url = url.rstrip("/") if "://" in url else f"http://{url}"
        if not (key.isascii() and key.isprintable()):
            raise BadRequest("the admin key must be printable ASCII")
        # The master bounds every wait, and a load may take many minutes.
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=httpx.Timeout(10, read=None)
        )

    @classmethod
    def find(cls, url: str | None, config_file: Path | None) -> "AdminClient":
        """The flag and the environment win over the config file."""
        key = secret_from_environment("ADMIN_TOKEN", os.environ) or ""
        if config_file is None:
            return cls(url or DEFAULT_URL, key)
        findings = read_config(config_file)
        if (config := findings.config) is None:
            raise ConfigError(findings.problems)
        key = next(iter(config.auth.admin_keys), key)
        return cls(url or f"http://{config.server.bind.from_this_host}", key)

    def get(self, route: str, **query: str | None) -> Any:
        return self.request("GET", f"/router/v1/{route}", params=_given(query))

    def post(self, route: str, **body: Any) -> Any:
        return self.request("POST", f"/router/v1/{route}", json=_given(body))

    def mcp(self, model: str, method: str, **params: Any) -> Any:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.request("POST", "/router/mcp", params={"model": model}, json=message)["result"]

    def request(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self._http.request(method, self.url + path, **options)
            body = response.json()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(f"cannot reach {self.url} ({error}); give --url or --config") from error
        except ValueError as error:
            raise Unavailable(f"{self.url} is not a Hostler master; give --url or --config") from error
        if response.status_code == 401:
            raise Refusal("the admin key is missing or wrong; set HOSTLER_ADMIN_TOKEN or give --config")
        if isinstance(body, dict) and isinstance(refusal := body.get("error"), dict):
            raise Refusal(str(refusal.get("message")))
        if response.is_error:
            raise Unavailable(f"{self.url} answered {response.status_code}; is it a Hostler master?")
        return body


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
