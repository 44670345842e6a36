"""Metrics, logs and the API's description."""

import json
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import until
from tests.support.router import content


def samples(master):
    return [
        sample
        for family in text_string_to_metric_families(master.get("/metrics").text)
        for sample in family.samples
    ]


def test_metrics_count_what_happened_by_model_and_node(fleet):
    master, _ = fleet.cluster({"A": fleet.with_tools(), "B": {}})
    master.chat("A", stream=True)
    master.chat("A", status=400)
    master.call("A", "echo")
    master.admin("tools/select", model="A", query="echo")
    content(master.chat("B"))
    master.row(public_id="B", loaded=True)
    totals = Counter()
    for sample in samples(master):
        if (sample.labels.get("model"), sample.labels.get("node")) == ("A", "a"):
            totals[sample.name.removeprefix("hostler_")] += sample.value
    expected = {
        **dict.fromkeys(("requests_total", "request_seconds_count"), 4),
        **dict.fromkeys(("errors_total", "first_token_seconds_count", "tool_calls_total"), 1),
        **dict.fromkeys(("ranking_seconds_count", "loads_total", "evictions_total"), 1),
        **dict.fromkeys(("leases", "queue_depth", "model_loaded"), 0),
    }
    assert {name: totals.get(name) for name in expected} == expected


def test_a_client_cannot_inflate_the_labels(fleet):
    router = fleet.standalone({"M": fleet.with_tools()})

    def series_after(word):
        router.chat(word)
        router.post(f"/{word}", {})
        router.mcp("M", word)
        router.try_call("M", word)
        router.admin("load", model="M", node_id=word)
        return {(sample.name, *sample.labels.items()) for sample in samples(router)}

    assert series_after("one") == series_after("two")


def test_logs_are_json_on_request(fleet):
    router = fleet.standalone({"M": {}}, logging={"format": "json"})
    request_id = router.chat("M").headers["x-request-id"]
    router.stop()
    lines = [json.loads(line) for line in router.log.splitlines()]
    assert [line["status"] for line in lines if line.get("request_id") == request_id] == [200, 200]


def test_an_admin_can_read_a_backends_recent_output(fleet):
    master, _ = fleet.cluster({"K": {"backend_mode": "kobold"}})
    content(master.chat("K"))
    lines = until(lambda: master.get("/router/v1/logs", model="K").json()["data"][0]["lines"])
    assert lines[0].startswith("Namespace(")


def test_openapi_describes_every_admin_route(fleet):
    paths = fleet.master().get("/openapi.json").json()["paths"]
    verbs = [
        "models",
        "nodes",
        "load",
        "unload",
        "disable",
        "enable",
        "forget",
        "drain",
        "resume",
        "logs",
        "tools/select",
    ]
    assert {f"/router/v1/{verb}" for verb in verbs} <= paths.keys()
    assert paths["/router/v1/load"]["post"]["security"] and paths["/router/v1/load"]["post"]["requestBody"]
