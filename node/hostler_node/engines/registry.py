"""The engines that this node can run, by name. Each is the `ENGINE` of the module that has its name."""

import importlib
import re

from hostler_common.spec.engines import ENGINE_INFO
from hostler_node.engines.base import Backend

ENGINES: dict[str, type[Backend]] = {
    name: importlib.import_module("hostler_node.engines." + re.sub(r"\W", "_", name)).ENGINE
    for name in ENGINE_INFO
}
