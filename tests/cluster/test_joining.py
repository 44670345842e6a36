"""`hostler init --master`, `hostler join` and the systemd unit."""

import re
import shlex
import shutil
import subprocess
from configparser import ConfigParser
from pathlib import Path

import pytest
import yaml

from hostler_common.config.credentials import peer_is_allowed
from hostler_common.config.file import read_config
from hostler_common.config.settings import Limits
from hostler_common.config.values import parse_duration
from tests.support.driver import card
from tests.support.processes import Forked, free_port, hostler, status_and_output, until
from tests.support.router import KEYS

UNIT = Path(__file__).parents[2] / "deploy/hostler.service"


def test_init_prints_the_line_that_joins_its_master_and_prints_it_again(tmp_path):
    file = tmp_path / "config.yaml"
    first, again = (status_and_output("init", "--master", "--config", file)[1] for _ in range(2))
    config, line = read_config(file).require_config(), re.search("hostler join .*", first)[0]
    _, _, address, *token = shlex.split(line)
    assert line in again and token == ["--token", *config.cluster.token] and address.endswith(":8081")
    assert (config.cluster.role, config.models.from_master) == ("master", "hub")
    assert (
        peer_is_allowed(address[:-5], config.server.allowed_cidrs) or "outside server.allowed_cidrs" in first
    )
    file.write_text("cluster: {role: standalone}")
    assert "is not a master's config" in status_and_output("init", "--master", "--config", file)[1]


def test_join_writes_a_node_only_for_a_master_that_admits_it(fleet, driver):
    def join(*arguments, token=KEYS["cluster"]):
        return status_and_output("join", *arguments, "--token", token, "--config", file)

    driver.report(card(), card())
    master = fleet.router("master", "master", cluster={"node_id": None}).start(models={"from_master": "hub"})
    assert master.nodes() == []
    route, file = master.settings["cluster"]["bind"], fleet.home / "new/config.yaml"
    for arguments, token, error in [
        ([route], "wrong-token", "does not accept this token"),
        ([f"127.0.0.1:{free_port()}"], KEYS["cluster"], "check that `hostler serve` runs there"),
        ([master.settings["server"]["bind"]], KEYS["cluster"], "its port for nodes"),
        (["a/b"], KEYS["cluster"], "the address: must be host:port"),
        ([route, "--label", "h100"], KEYS["cluster"], "--label: must be labels"),
    ]:
        status, printed = join(*arguments, token=token)
        assert status == 1 and error in printed and token not in printed and not file.parent.exists(), printed

    env = {**driver.env, "HOSTLER_CLUSTER_TOKEN": KEYS["cluster"]}
    joined = hostler("join", route, "--label", "gpu=h100", "--config", file, env=env)
    assert joined.returncode == 0 and joined.stdout.endswith(f"Next: hostler serve --config {file}\n")
    written = yaml.safe_load(file.read_text())
    assert "auth" not in written and written["backend"]["gpus"] == [0, 1] and file.stat().st_mode & 0o77 == 0
    assert join(route)[0] == 0 and "is not overwritten" in join(route, token="another")[1]
    node = fleet.router("stand-in", "node")
    node.process = Forked(file, fleet.timings, {}, node.folder / "log")
    (row,) = until(master.nodes)  # under another ID than the master's own node, which has this host's name
    assert (row["labels"], row["from_master"], row["gpus"]) == ({"gpu": "h100"}, "hub", [0, 1])


def test_the_unit_is_valid_and_leaves_the_drain_to_hostler(tmp_path):
    (unit := ConfigParser(interpolation=None)).read(UNIT)
    assert unit["Service"]["KillMode"] == "mixed"
    assert parse_duration(unit["Service"]["TimeoutStopSec"].removesuffix("in")) > Limits().drain_timeout
    if not shutil.which("systemd-analyze"):
        pytest.skip("install systemd, to verify the unit")
    (copy := tmp_path / UNIT.name).write_text(
        UNIT.read_text().replace("/opt/hostler/bin/hostler", "/bin/true")
    )
    verdict = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert verdict.returncode == 0 and UNIT.name not in verdict.stderr, verdict.stderr
