"""Finds the node's devices, with llama-server's help where there is one."""

import asyncio
import logging
from contextlib import suppress

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError
from hostler_common.tasks import in_daemon_thread
from hostler_node.devices.survey import Devices, survey, unmeasured
from hostler_node.engines.llama import LlamaServer

log = logging.getLogger("hostler.node")

SURVEY_SECONDS = 60


def find_devices(config: Config) -> Devices:
    """Blocking."""
    llama_server = None
    with suppress(ConfigError):
        llama_server = LlamaServer.find_program(config)
    return survey(config, llama_server)


async def find_devices_in_time(config: Config) -> Devices:
    try:
        return await asyncio.wait_for(in_daemon_thread(lambda: find_devices(config)), SURVEY_SECONDS)
    except TimeoutError:
        log.error("the GPUs' driver has not answered in %d s, so they are not measured", SURVEY_SECONDS)
        return unmeasured(config)
