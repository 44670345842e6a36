"""An OpenAI-compatible server that someone else runs. The node only probes it."""

import asyncio

from hostler_common.errors import BackendFailed, DeadlineExceeded, Refusal
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.openai_server import OpenAiServer

PROBE_EVERY_SECONDS = 2
PROBES_TO_FAIL = 2


class External(OpenAiServer):
    program = "the external server"
    is_external = True

    async def start(self) -> None:
        server = self.launch.spec.server
        self.endpoints.append(
            Endpoint(self.program, server.url, server.health, server.api_key, self.launch.redactor)
        )
        try:
            await self.endpoints[0].check_health()
        except Refusal as error:
            raise BackendFailed(f"{error}; start it, or correct url, health or api_key") from error
        await self._recognise()

    async def wait(self) -> str:
        """Returns once it is unhealthy."""
        endpoint, failures = self.endpoints[0], 0
        while True:
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            try:
                await endpoint.check_health()
                failures = 0
            except DeadlineExceeded:
                endpoint.silence.begin()  # it may only be busy, which the watchdog can tell
            except BackendFailed as error:
                if (failures := failures + 1) == PROBES_TO_FAIL:
                    return str(error)
            except Refusal:
                continue  # the node could not ask
