"""A real nginx, with nothing configured but what a test asks for."""

import socket
from contextlib import suppress

from tests.support.processes import free_port, until

# All but `upstreams` and `locations` keeps nginx inside its folder.
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t;
  fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  {upstreams}
  server {{ listen 127.0.0.1:{port}; {locations} }}
}}
"""


def start_nginx(fleet, program, locations, upstreams=""):
    """Gives its URL. It ends with the fleet."""
    port, config = free_port(), fleet.home / "nginx.conf"
    config.write_text(CONFIG.format(port=port, locations=locations, upstreams=upstreams))
    fleet.helper([program, "-p", fleet.home, "-c", config, "-e", "stderr"])

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    until(listens)
    return f"http://127.0.0.1:{port}"
