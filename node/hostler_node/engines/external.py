"""An OpenAI-compatible server that someone else runs. The node only probes it."""

import asyncio
import re
from dataclasses import replace
from urllib.parse import urlsplit

from hostler_common.errors import BackendFailed, DeadlineExceeded, RequestError
from hostler_common.spec.model_spec import ModelSpec
from hostler_mcp.definition import EntryError
from hostler_node.engines.base import FillVariables
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.unknown_server import UnknownServer

PROBES_TO_FAIL = 2


class External(UnknownServer):
    program = "the external server"
    is_external = True

    @classmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        url = fill(spec.options["url"], "url").strip()
        if fault := _url_fault(url):
            raise EntryError("url", fault)
        return super().prepare(replace(spec, options={**spec.options, "url": url}), fill)

    async def start(self) -> None:
        server = self.launch.spec.options
        self.endpoints.append(
            Endpoint(self.program, server.url, server.health, server.api_key, self.launch.redactor)
        )
        try:
            await self.endpoints[0].check_health()
        except RequestError as error:
            raise BackendFailed(f"{error}; start it, or correct url, health or api_key") from error
        await self._recognise()

    async def wait(self) -> str:
        """Returns once it is unhealthy."""
        endpoint, failures = self.endpoints[0], 0
        while True:
            await asyncio.sleep(self.launch.config.timings.external_probe)
            try:
                await endpoint.check_health()
                failures = 0
            except DeadlineExceeded:
                endpoint.silence.begin()  # it may only be busy, which the watchdog can tell
            except BackendFailed as error:
                if (failures := failures + 1) == PROBES_TO_FAIL:
                    return str(error)
            except RequestError:
                continue  # the node could not ask


def _url_fault(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or re.search(r"[\s\\]", url):
        return "must be a URL such as http://127.0.0.1:11434/v1"
    if parts.username is not None or parts.query or parts.fragment:
        return "may hold no login, ?query or #fragment; give a key as api_key"
    if parts.path.rstrip("/").endswith(("/completions", "/embeddings", "/models", "/api")):
        return "names a route; give the server's base URL, which usually ends in /v1"
    return ""


ENGINE = External
