"""`models.aliases`: other names for a model, and the models that stand in for it."""

import json

from tests.support.processes import until
from tests.support.router import bearer, content


def ids(master, key="inference"):
    return [model["id"] for model in master.get("/v1/models", key).json()["data"]]


def test_an_alias_is_listed_and_answered_by_its_name_and_counted_by_its_models(fleet):
    router = fleet.standalone({"big": fleet.with_tools(router_gpus=0), "small": {"router_gpus": 0}})
    assert router.chat("gpt-4o").status_code == 404
    aliases = {"gpt-4o": "big", "openai/o1:latest": ["gone", "big", "small"], "nothing": "gone"}
    router.edit(models={"aliases": aliases})
    assert router.admin("reload").json()["changed"] == ["models.aliases"]
    assert ids(router) == ["big", "gpt-4o", "openai/o1:latest", "small"]
    assert router.get("/v1/models/openai/o1:latest", "inference").json()["id"] == "openai/o1:latest"
    assert "gpt-4o" in [model["name"] for model in router.get("/api/tags", "inference").json()["models"]]

    ann, bob = router.add_key("ann", models=["big"]), router.add_key("bob", models=["small", "gpt-*"])
    assert router.chat("gpt-4o", key=ann).json()["model"] == "gpt-4o"
    with router.stream("gpt-4o", key=ann) as reply:
        assert {json.loads(line[6:])["model"] for line in reply.iter_lines() if "{" in line} == {"gpt-4o"}
    assert "echo" in router.tool_names("gpt-4o", key=ann)
    assert router.post(
        "/router/v1/tools/select", {"model": "gpt-4o", "query": "echo"}, headers=bearer(ann)
    ).is_success
    assert "matches only an alias" in router.admin("keys", name="c", allow="tools", models="gpt-*").text
    assert ids(router, bob) == ["openai/o1:latest", "small"]
    for hidden in (router.chat("gpt-4o", key=bob), router.mcp("gpt-4o", "tools/list", key=bob)):
        assert hidden.status_code == 404 and "big" not in hidden.text
    assert router.chat("openai/o1:latest", key=bob).is_success
    until(
        lambda: (
            [(row["key"], row["model"]) for row in router.listed("usage")]
            == [("ann", "big"), ("bob", "small")]
        )
    )
    assert "it is an alias of gone" in router.chat("nothing").text
    assert "the alias nothing has no model that is up" in router.command("status")[1]


def test_a_list_falls_back_from_a_full_queue_and_from_no_replica_but_tools_never_do(fleet):
    master = fleet.router("master", "master").start(models={"aliases": {"big": ["big", "small"]}})
    node = fleet.node("a", {"big": fleet.with_tools(parallelrequests=1)}, limits={"max_queue": 1})
    fleet.node("b", {"small": fleet.with_tools()})
    assert content(master.chat("big")) == "a" and master.chat("big", status=400).status_code == 400
    waiting = [fleet.later(master.chat, "big", {"gate": "go"}, "a", tag="held") for _ in range(2)]
    fleet.wait_for("request", 2, tag="held")
    waiting += [fleet.later(master.chat, "big") for _ in range(2)]
    overflow = until(lambda: next((each.result() for each in waiting if each.done()), None))
    assert (content(overflow), overflow.json()["model"]) == ("b", "big")
    record = master.record_of(overflow)
    assert record["model"] == "small" and master.used("inference")[0] == 3
    fleet.open("go")
    assert sorted(content(each.result()) for each in waiting) == ["a", "a", "a", "b"]

    node.stop()
    assert content(master.chat("big")) == "b" and master.try_call("big", "echo").status_code == 503
    master.admin("disable", model="small")
    assert "big has no replica that is up" in master.chat("big").text
