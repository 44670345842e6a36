"""What the master does for the dashboard. tests/browser has the page itself."""

import os
import re
import signal
from itertools import product
from urllib.parse import urljoin

import pytest

from hostler_master.status.rows import ReplicaRow
from tests.support.processes import until
from tests.support.router import bearer


class Reader:
    """Keeps a copy of the feed's tables, as the page does."""

    def __init__(self, master, key="admin"):
        self.master, self.key, self.cursor, self.tables = master, key, "", {}

    def read(self):
        self.reply = self.master.get("/router/v1/dashboard/changes", self.key, after=self.cursor)
        changes = self.reply.raise_for_status().json()
        earlier = {} if changes["whole"] else self.tables
        self.tables = {
            name: {key: row for key, row in (earlier.get(name, {}) | rows).items() if row is not None}
            for name, rows in changes["tables"].items()
        }
        self.cursor = changes["cursor"]
        return changes

    def agrees_with_listings(self):
        self.read()
        replicas = [ReplicaRow(**row).model_dump() for row in self.tables["replicas"].values()]
        nodes = {row["node_id"]: row["state"] for row in self.master.listed("nodes", self.key)}
        return {name: row["state"] for name, row in self.tables["nodes"].items()} == nodes and sorted(
            replicas, key=str
        ) == sorted(self.master.listed("models", self.key), key=str)


@pytest.mark.processes
def test_the_feed_sends_only_changes_follows_the_listings_and_keeps_to_a_keys_patterns(fleet):
    sized = {"router_gpus": "auto", "router_memory": "1GB"}
    master, node = fleet.cluster({"M": sized, "secret": sized}, backend={"gpu_memory": "8GB"})
    narrow = master.add_key("wall", "monitor", models=["M*"])
    readers = everything, restricted = Reader(master), Reader(master, narrow)
    assert everything.read()["whole"] and restricted.read()["whole"]
    for change in (
        lambda: master.chat("secret").raise_for_status(),
        lambda: master.admin("disable", model="M").raise_for_status(),
        lambda: (node.write_model("More"), master.row(public_id="More")),
        lambda: ((node.models / "More.kcpps").unlink(), until(lambda: not master.rows(local_id="More"))),
        lambda: master.admin("drain", node_id="a").raise_for_status(),
    ):
        change()
        for reader in readers:
            until(reader.agrees_with_listings)
    assert not (quiet := everything.read())["whole"] and quiet["tables"]["replicas"] == {}
    occupants = everything.tables["nodes"]["a"]["devices"][0]["models"]
    assert [(each["local_id"], each["reserved"]) for each in occupants] == [("secret", 2**30)]
    assert "secret" not in str(restricted.tables)
    assert not any(row.get("tokens") for row in restricted.tables["traffic"].values())
    assert master.listed("dashboard/models", narrow) == []
    for route, key in product(("keys", "logs"), (narrow, master.add_key("scraper", "monitor", models=["*"]))):
        assert master.get(f"/router/v1/dashboard/{route}", key, model="M", node_id="a").status_code == 403

    node.stop(signal.SIGKILL)
    master.stop()
    master.start()
    assert everything.read()["whole"] and everything.agrees_with_listings()
    assert [(row["state"], row["drained"], row["address"]) for row in master.nodes()] == [
        ("down", True, "127.0.0.1")
    ]
    assert 'hostler_node_up{node="a"} 0.0' in master.get("/metrics").text


def test_a_load_that_is_not_awaited_goes_on_and_its_failure_is_recorded(fleet):
    router = fleet.standalone({"M": {}})
    router.behave(load_gate="late")
    cursor = router.get("/router/v1/requests").json()["cursor"]
    assert router.admin("load", model="M", node_id="missing", wait=False).status_code == 404
    accepted = router.admin("load", model="M", wait=False)
    assert accepted.status_code == 202 and router.row(public_id="M", state="loading")
    listing = router.get("/router/v1/requests", after=f"other-7,{cursor}").json()
    assert [row["status"] for row in listing["data"]] == [404]
    os.kill(fleet.wait_for("start")["pid"], signal.SIGKILL)
    assert router.record_of(accepted)["error_code"]
    assert [row["status"] for row in router.listed("requests", after=listing["cursor"])] == [202]


def test_a_browser_is_led_to_a_page_whose_every_address_is_relative(fleet):
    master = fleet.master()
    for headers in ({}, {"Accept": "text/html, image/gif, */*; q=.2", "User-Agent": "Java/17"}):
        assert master.http.get("/", headers=headers).text == "Ollama is running"
    assert master.http.get("/", headers={"Accept": "text/html"}).headers["location"] == "ui/"
    for page in ("/ui", "/ui/"):
        links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', master.http.get(page).text)
        waiting, found = [urljoin(f"/llm{page}", link) for link in links], set()
        while waiting:
            found.add(path := waiting.pop())
            assert path.startswith("/llm/ui/")
            text = master.http.get(path.removeprefix("/llm")).raise_for_status().text
            waiting += {urljoin(path, name) for name in re.findall(r'from "([^"]+)";', text)} - found
        assert len(found) > 20
    assert master.listed("requests") == []

    proxied = {**bearer("admin"), "Origin": "http://localhost:8000"}
    for extra, status in (
        ({}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Host": "rebound.example"}, 403),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
    ):
        assert master.post("/router/v1/reload", {}, headers=proxied | extra).status_code == status
