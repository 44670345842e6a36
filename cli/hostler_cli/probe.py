"""The health check of a container. It runs often, so it imports little."""

import http.client
import ssl
from contextlib import closing

from hostler_common.config.settings import Config
from hostler_common.errors import Unavailable
from hostler_node.uplink.health import is_joined


def require_healthy(config: Config) -> None:
    if config.cluster.role == "node":
        if not is_joined(config):
            raise Unavailable("this node is not running, or has joined no master")
        return
    with closing(_connection(config)) as connection:
        connection.request("GET", "/ready")
        if (status := connection.getresponse().status) != 200:
            raise Unavailable(f"/ready answered {status}")


def _connection(config: Config) -> http.client.HTTPConnection:
    address = config.server.bind.from_this_host
    if config.server.tls is None:
        return http.client.HTTPConnection(*address, timeout=3)
    # The certificate names the host as clients know it. No key is sent, so this need not check it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(*address, timeout=3, context=context)
