"""What a master sends a node about a declaration, and which of several masters' orders a node obeys."""

import asyncio

import msgspec
import pytest

from hostler_common.config.file import read_config
from hostler_common.config.reloading import LiveConfig
from hostler_common.rpc.route_pb2 import Assignment, DesiredState, Snapshot
from hostler_common.spec.versions import Version
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.status.declaration_status import DeclarationStatus
from hostler_node.engines.hardware import find_devices
from hostler_node.node import Node
from tests.support.embedded import embedded_master


async def test_a_secret_goes_only_to_a_chosen_node_that_may_use_it(tmp_path):
    async with embedded_master(tmp_path) as master:
        document = {"engine": "external", "url": "http://h/v1", "api_key": "planted", "nodes": "any hub none"}
        await master.declarations.apply("M", document, refresh=False)
        sent = asyncio.Queue()
        master.sessions.send = lambda node, desired_state: sent.put_nowait((node.node_id, desired_state))
        for node_id, policy in [("another", "any"), ("any", "any"), ("hub", "hub"), ("none", "none")]:
            master.registry.join(NodeConnection(node_id, "", "", "", Snapshot(from_master=policy)))
        orders = [await sent.get() for _ in range(3)]
        knows = {
            node_id: b"planted" in desired_state.SerializeToString() for node_id, desired_state in orders
        }
        assert knows == {"any": True, "hub": False, "none": False} and sent.empty()


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("--pat planted --passphrase=planted", "--pat [redacted] --passphrase=[redacted]"),
        ("-u me:planted ghp_planted3D4e5F6g7H8i9", "-u [redacted] [redacted]"),
        ("--api-key -planted -pPlanted1", "--api-key [redacted] [redacted]"),
        ("--jinja --api-key ${KEY} --alias={name}", "--jinja --api-key ${KEY} --alias={name}"),
    ],
)
async def test_a_listing_shows_flags_and_variables_and_no_value(tmp_path, typed, shown):
    async with embedded_master(tmp_path) as master:
        document = {"weights": "/w.gguf", "args": typed.split()}
        row = await master.declarations.apply("M", document, refresh=False)
        listed = DeclarationStatus(master.registry, master.ledger_cache, master.status).describe(row)
    assert listed.document["args"] == shown.split()


async def test_a_request_avoids_a_replica_that_is_updating_unless_it_is_the_only_one(tmp_path):
    async with embedded_master(tmp_path) as master:
        await master.join("a", state="loading", updating=True)
        assert await master.place("infer") == "a"
        await master.join("b", state="stopped")
        assert await master.place("infer") == "b"


async def test_a_node_ignores_a_master_that_lags_behind_a_change_or_a_removal(tmp_path):
    def apply(revision, version):
        content = msgspec.json.encode(Version(version, {"weights": "/w"}, None, 0))
        node.apply(
            DesiredState(name="M", revision=revision, assignment=Assignment(version=version), version=content)
        )
        return [observed.assignment.version for observed in node.snapshot().observed_states]

    (tmp_path / "config.yaml").write_text("{models: {from_master: any}, llama: {binary_path: /bin/true}}")
    config = read_config(tmp_path / "config.yaml").require_config()
    node = Node(LiveConfig(config), find_devices(config))
    try:
        assert apply(2, "new") == apply(1, "old") == ["new"]
        assert apply(3, "") == apply(2, "new") == []
        assert apply(4, "again") == ["again"]
    finally:
        await node.close()
