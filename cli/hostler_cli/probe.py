"""The health check of a container. It runs often, so it imports little."""

import http.client
from contextlib import closing

from hostler_common.config import Config
from hostler_common.errors import Unavailable
from hostler_node.uplink.health import is_joined


def require_healthy(config: Config) -> None:
    if config.cluster.role == "node":
        if not is_joined(config):
            raise Unavailable("this node is not running, or has joined no master")
        return
    with closing(http.client.HTTPConnection(*config.server.bind.from_this_host, timeout=3)) as connection:
        connection.request("GET", "/ready")
        if (status := connection.getresponse().status) != 200:
            raise Unavailable(f"/ready answered {status}")
