"""The node route behind nginx's `grpc_pass`, with the settings that the manual gives."""

import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import trustme

from tests.support.load import steady
from tests.support.nginx import CONFIG
from tests.support.processes import free_port, until
from tests.support.router import content, tokens

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
QUIET_SECONDS = 65  # nginx's timeouts are 60 s


@pytest.mark.processes
@pytest.mark.clients
@pytest.mark.timeout(200)
def test_a_reload_and_a_quiet_minute_fail_no_request(fleet, provided):
    authority, port, home = trustme.CA(), free_port(), fleet.home
    authority.cert_pem.write_to_path(home / "ca.pem")
    for name, host in (("proxy", "127.0.0.1"), ("master", "master.example.com")):
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(home / f"{name}.pem")
    master = fleet.master(cluster={"tls": dict.fromkeys(("cert_file", "key_file"), str(home / "master.pem"))})
    (server,) = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    server = server.replace("listen 8081", f"listen 127.0.0.1:{port}").replace("/etc/nginx", str(home))
    server = server.replace("proxy.key", "proxy.pem").replace(
        "10.0.0.5:8081", master.settings["cluster"]["bind"]
    )
    # Only with a master process does a reload send GOAWAY, and leave the old workers to finish.
    config = CONFIG.format(port=free_port(), locations="", upstreams=server).replace(
        "master_process off;", ""
    )
    (home / "nginx.conf").write_text(config)
    nginx = fleet.helper([provided("NGINX", "nginx"), "-p", home, "-c", home / "nginx.conf", "-e", "stderr"])
    cluster = {"master": f"127.0.0.1:{port}", "tls": {"ca_file": str(home / "ca.pem")}}
    node = fleet.node("a", {"M": {}}, cluster=cluster)

    with master.stream("M", "before", {"gate": "end"}, "after") as reply:
        words = tokens(reply.iter_lines())
        assert next(words) == "before"
        with steady(lambda _: master.chat("M").status_code) as outcomes:
            nginx.send_signal(signal.SIGHUP)
            until(
                lambda: any(
                    "shutting down" in " ".join(each.cmdline())
                    for each in psutil.Process(nginx.pid).children()
                )
            )
            assert len(content(master.chat("M", {"flood": 40}, padding="x" * 3_000_000))) == 40 * 65536
        time.sleep(QUIET_SECONDS)
        fleet.open("end")
        assert list(words) == ["after"]
    assert set(outcomes) == {200} and node.log.count("joined the master") == 1
