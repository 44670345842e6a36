import hashlib
import json

import openai
import pytest

from tests.support.processes import until
from tests.support.router import KEYS, bearer, chat_body, content


@pytest.fixture(scope="module")
def master(shared_fleet):
    """`M-2` is a public ID that differs from its local one."""
    fleet, kwargs = shared_fleet, {"enable_thinking": False}
    master = fleet.master()
    fleet.node("first", {"M": {"contextsize": 1}, "K": {"contextsize": 1}})
    models = {
        "M": {"embeddingsmodel": fleet.weights("embedder")},
        "K": {"backend_mode": "kobold"},
        "strict": {"jinja_kwargs": json.dumps(kwargs)},
        "lenient": {"jinja_kwargs": kwargs, "router_jinja_kwargs_precedence": "client"},
        "seeing": fleet.with_tools(mmproj=fleet.weights("projector")),
    }
    fleet.node("a", {name: {**settings, "router_gpus": 0} for name, settings in models.items()})
    return master


@pytest.fixture
def client(master):
    return openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"], max_retries=0)


def test_models_are_listed_once_by_public_id(client):
    assert [model.id for model in client.models.list()] == [
        "K",
        "K-2",
        "M",
        "M-2",
        "lenient",
        "seeing",
        "strict",
    ]
    assert client.models.retrieve("M-2").id == "M-2"


@pytest.mark.parametrize("model", ["M-2", "K-2"])
def test_replies_and_every_chunk_carry_the_public_id(master, client, model):
    asked = {"model": model, "extra_body": {"script": ["one ", '"model": "M"']}}
    reply = client.chat.completions.create(messages=[], **asked)
    assert (reply.model, reply.choices[0].message.content) == (model, 'one "model": "M"')
    chunks = list(client.chat.completions.create(messages=[], stream=True, **asked))
    assert {chunk.model for chunk in chunks} == {model}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == 'one "model": "M"'
    assert master.post("/v1/completions", {"model": model, "prompt": "hi"}).json()["model"] == model


def test_embeddings_come_from_a_process_of_their_own(client, shared_fleet):
    reply = client.embeddings.create(model="M-2", input="hi", encoding_format="float")
    assert (reply.model, reply.data[0].embedding) == ("M-2", [0.25, -0.5])
    assert ["--embeddings" in e["argv"] for e in shared_fleet.events("start", model="M")] == [False, True]


@pytest.mark.parametrize("path", ["rerank", "reranking"])
def test_the_other_text_routes_are_relayed(master, path):
    reply = master.post(f"/v1/{path}", {"model": "M-2"}, headers={"x-api-key": KEYS["inference"]})
    assert reply.json() == {"model": "M-2", "path": f"/v1/{path}"}


def test_kobold_paths_are_relayed(master):
    assert master.post("/api/v1/generate?model=K-2", {"script": ["hi"]}).json() == {
        "results": [{"text": "hi"}]
    }
    named = bearer("inference") | {"X-Tensors-Model": "K-2"}
    assert master.post("/api/extra/tokencount", {"prompt": "a b"}, headers=named).json() == {"value": 2}
    stream = master.post("/api/extra/generate/stream", {"model": "K-2"}).text
    assert '"finish_reason": "stop"' in stream and "error" not in stream


def test_ollama_discovery_loads_nothing(master, shared_fleet):
    tags = {model["name"]: model for model in master.get("/api/tags", "inference").json()["models"]}
    assert tags["seeing"]["capabilities"] == ["completion", "vision", "tools"]
    assert master.post("/api/show", {"name": "M-2"}).json()["capabilities"] == ["completion", "embedding"]
    assert master.post("/api/show", {"model": "nope"}).json() == {"error": 'model "nope" was not found'}
    assert master.get("/api/version", "inference").json()["version"]
    master.admin("load", model="strict")
    loaded = [model["name"] for model in master.get("/api/ps", "inference").json()["models"]]
    assert "strict" in loaded and "seeing" not in loaded and "seeing" not in shared_fleet.loads()


@pytest.mark.parametrize(
    ("model", "path", "cause"),
    [
        ("M-2", "/api/v1/generate", "no KoboldCpp routes"),
        ("K-2", "/v1/rerank", "koboldcpp, which does not serve"),
    ],
)
def test_a_route_that_the_backend_lacks_says_so(master, model, path, cause):
    reply = master.post(path, {"model": model})
    assert reply.status_code == 404 and cause in reply.text


def test_kobolds_errors_become_openai_shaped(master):
    reply = master.chat("K-2", status=400)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "Error parsing input.")


@pytest.mark.parametrize(("model", "thinking"), [("strict", False), ("lenient", True)])
def test_jinja_kwargs_are_merged_by_their_precedence(master, shared_fleet, model, thinking):
    content(master.chat(model, tag=model, chat_template_kwargs={"enable_thinking": True, "own": 1}))
    sent = json.loads(shared_fleet.wait_for("request", tag=model)["raw"])
    assert sent["chat_template_kwargs"] == {"enable_thinking": thinking, "own": 1}


def test_a_body_reaches_the_backend_unchanged_but_for_the_model(master, shared_fleet):
    body = (
        '{ "tag":"exact",\n "model" : "M-2", "seed": 1180591620717411303424, "p": 0.10, "x": {"model":"M-2"}}'
    )
    content(master.http.post("/v1/chat/completions", content=body, headers=bearer("inference")))
    assert shared_fleet.wait_for("request", tag="exact")["raw"] == body.replace(': "M-2"', ': "M"')


def test_a_body_of_20_mb_crosses_byte_for_byte(master, shared_fleet):
    body = json.dumps(chat_body("strict", tag="large", prompt="é" * 10_000_000), ensure_ascii=False).encode()
    assert master.http.post("/v1/completions", content=body, headers=bearer("inference")).status_code == 200
    assert shared_fleet.wait_for("request", tag="large")["sha"] == hashlib.sha256(body).hexdigest()


def test_an_event_of_2_mb_split_inside_a_character_arrives_whole(client):
    token = "é" * 1_000_000
    chunks = client.chat.completions.create(
        model="M-2", messages=[], stream=True, extra_body={"script": [token]}
    )
    assert [chunk.choices[0].delta.content for chunk in chunks] == [None, token, None]


@pytest.mark.parametrize(
    ("body", "status"),
    [("{", 400), ("[]", 400), ("{}", 400), ('{"model": 7}', 400), ('{"model": "m-2"}', 404), (b"\xff", 400)],
)
def test_a_bad_request_gets_an_openai_shaped_error(master, body, status):
    reply = master.http.post("/v1/chat/completions", content=body, headers=bearer("inference"))
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")


def test_one_request_id_is_in_the_reply_both_logs_and_the_backends_request(master, shared_fleet):
    request_id = master.chat("M-2", tag="traced").headers["x-request-id"]
    for router in (master, shared_fleet.routers[-1]):
        until(lambda router=router: f"request_id={request_id} " in router.log)
    assert shared_fleet.wait_for("request", tag="traced")["headers"]["X-Request-Id"] == request_id


def test_the_log_line_of_a_request_that_reached_no_node_has_no_empty_fields(master):
    reply = master.http.post("/v1/chat/completions", content="{", headers=bearer("inference"))
    until(lambda: f"request_id={reply.headers['x-request-id']} status=400 " in master.log)


def test_a_master_with_local_models_serves_them_beside_its_nodes(fleet):
    master = fleet.master(models={"own": {}})
    fleet.node("a", {"far": {}})
    assert [content(master.chat(model)) for model in ("own", "far")] == ["master", "a"]


def test_the_only_model_needs_no_name_on_a_kobold_path(fleet):
    router = fleet.standalone({"K": {"backend_mode": "kobold"}})
    assert router.post("/api/v1/generate", {"prompt": "hi"}).json() == {"results": [{"text": "solo"}]}
