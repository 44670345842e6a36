"""Finds the node's devices, with an engine's help where one can list them."""

import asyncio
import logging

from hostler_common.config.settings import Config
from hostler_common.tasks import in_daemon_thread
from hostler_node.devices.survey import Devices, survey, unmeasured
from hostler_node.engines.registry import ENGINES

log = logging.getLogger("hostler.node")

SURVEY_SECONDS = 60


def find_devices(config: Config) -> Devices:
    """Finds the node's devices. It blocks."""
    listers = (engine.device_lister(config) for engine in ENGINES.values())
    return survey(config, next(filter(None, listers), None))


async def find_devices_in_time(config: Config) -> Devices:
    try:
        return await asyncio.wait_for(in_daemon_thread(lambda: find_devices(config)), SURVEY_SECONDS)
    except TimeoutError:
        log.error("the GPUs' driver has not answered in %d s, so they are not measured", SURVEY_SECONDS)
        return unmeasured(config)
