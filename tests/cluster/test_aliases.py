"""`models.aliases`: other names for a model, and the models that stand in for it."""

import json

import pytest

from tests.support.processes import until
from tests.support.router import bearer, content


def ids(master, key="inference"):
    return [model["id"] for model in master.get("/v1/models", key).json()["data"]]


ALIASES = {"gpt-4o": "big", "openai/o1:latest": ["gone", "big", "small"], "nothing": "gone"}


@pytest.fixture(scope="module")
def router(shared_fleet):
    models = {"big": shared_fleet.with_tools(router_gpus=0), "small": {"router_gpus": 0}}
    return shared_fleet.router("solo", "standalone", models).start(models={"aliases": ALIASES})


def test_a_reload_adds_an_alias(fleet):
    router = fleet.standalone({"big": {}})
    assert router.chat("gpt-4o").status_code == 404
    router.edit(models={"aliases": {"gpt-4o": "big"}})
    assert router.admin("reload").json()["changed"] == ["models.aliases"]
    assert router.chat("gpt-4o").is_success


def test_an_alias_is_in_every_listing(router):
    assert ids(router) == ["big", "gpt-4o", "openai/o1:latest", "small"]
    assert router.get("/v1/models/openai/o1:latest", "inference").json()["id"] == "openai/o1:latest"
    assert "gpt-4o" in [model["name"] for model in router.get("/api/tags", "inference").json()["models"]]


def test_a_reply_has_the_name_that_was_asked_for(router):
    assert router.chat("gpt-4o").json()["model"] == "gpt-4o"
    with router.stream("gpt-4o") as reply:
        assert {json.loads(line[6:])["model"] for line in reply.iter_lines() if "{" in line} == {"gpt-4o"}


def test_an_alias_serves_the_tools_of_its_model(router):
    key, selection = router.add_key("carl", models=["big"]), {"model": "gpt-4o", "query": "echo"}
    assert "echo" in router.tool_names("gpt-4o", key=key)
    assert router.post("/router/v1/tools/select", selection, headers=bearer(key)).is_success


def test_patterns_go_by_the_real_model_and_an_alias_does_not_show_a_hidden_one(router):
    key = router.add_key("dora", models=["small", "gpt-*"])
    assert ids(router, key) == ["openai/o1:latest", "small"]
    for hidden in (router.chat("gpt-4o", key=key), router.mcp("gpt-4o", "tools/list", key=key)):
        assert hidden.status_code == 404 and "big" not in hidden.text


def test_a_pattern_that_matches_only_an_alias_is_pointed_out(router):
    assert "matches only an alias" in router.admin("keys", name="c", allow="tools", models="gpt-*").text


@pytest.mark.parametrize(("alias", "model"), [("gpt-4o", "big"), ("openai/o1:latest", "small")])
def test_usage_is_counted_by_the_model_that_answered(router, alias, model):
    content(router.chat(alias, key=router.add_key(f"for-{model}", models=[model])))
    assert [row["model"] for row in until(lambda: router.listed("usage", key=f"for-{model}"))] == [model]


def test_an_alias_without_a_model_says_so(router):
    assert "it is an alias of gone" in router.chat("nothing").text
    assert "the alias nothing has no model that is up" in router.command("status")[1]


def test_a_list_falls_back_from_a_full_queue_and_from_no_replica_but_tools_never_do(fleet):
    master = fleet.router("master", "master").start(models={"aliases": {"big": ["big", "small"]}})
    node = fleet.node("a", {"big": fleet.with_tools(parallelrequests=1)}, limits={"max_queue": 1})
    fleet.node("b", {"small": fleet.with_tools()})
    assert content(master.chat("big")) == "a" and master.chat("big", status=400).status_code == 400
    waiting = [fleet.later(master.chat, "big", {"gate": "go"}, "a", tag="held")]
    fleet.wait_for("request", tag="held")
    waiting += [fleet.later(master.chat, "big") for _ in range(2)]
    overflow = until(lambda: next((each.result() for each in waiting if each.done()), None))
    assert (content(overflow), overflow.json()["model"]) == ("b", "big")
    record = master.record_of(overflow)
    assert record["model"] == "small" and master.used("inference")[0] == 3
    fleet.open("go")
    assert sorted(content(each.result()) for each in waiting) == ["a", "a", "b"]

    node.stop()
    assert content(master.chat("big")) == "b" and master.try_call("big", "echo").status_code == 503
    master.admin("disable", model="small")
    assert "big has no replica that is up" in master.chat("big").text


def test_a_pattern_takes_the_names_that_are_no_models_and_the_longest_wins(fleet):
    aliases = {"claude-*": "big", "claude-*haiku*": "small", "claude-3": "small"}
    models = {name: {"router_gpus": 0} for name in ("big", "small", "claude-local")}
    router = fleet.router("solo", "standalone", models).start(models={"aliases": aliases})

    def served_by(name, key="inference"):
        reply = router.chat(name, key=key)
        assert reply.json()["model"] == name
        return router.record_of(reply)["model"]

    asked = ("claude-opus-5-6", "claude-4-haiku-1", "claude-3", "claude-local")
    assert list(map(served_by, asked)) == ["big", "small", "small", "claude-local"]
    assert served_by("claude-local", router.add_key("ann", models=["big"])) == "big"
    assert router.chat("Claude-opus").status_code == 404
    assert ids(router) == ["big", "claude-3", "claude-local", "small"]
    assert router.get("/v1/models/claude-opus", "inference").json()["id"] == "claude-opus"


def test_the_next_model_is_tried_if_the_first_lacks_the_route_or_is_of_another_kind(fleet):
    embedder = {"model_param": "", "embeddingsmodel": fleet.weights("embedder"), "router_gpus": 0}
    models = {"chats.model.yaml": fleet.chat_only(), "embeds": embedder, "llama": {"router_gpus": 0}}
    aliases = {"any": ["embeds", "chats", "llama"], "short": ["chats"]}
    router = fleet.router("solo", "standalone", models).start(models={"aliases": aliases})
    assert (
        router.record_of(router.post("/v1/completions", {"model": "any", "prompt": "a"}))["model"] == "llama"
    )
    assert router.record_of(router.chat("any"))["model"] == "chats"
    assert (
        "does not serve /v1/completions"
        in router.post("/v1/completions", {"model": "short", "prompt": "a"}).text
    )
