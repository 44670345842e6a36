"""`previous_response_id`, and the responses that are stored for it."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.support.router import KEYS, bearer

SECRET = "the password is swordfish"


@pytest.fixture(scope="module")
def master(shared_fleet):
    return shared_fleet.replicas("ab", {"M.model.yaml": shared_fleet.chat_only("--alternate")}, load="M")[0]


@pytest.fixture
def client(master):
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"], max_retries=0) as client:
        yield client


def ask(master, text, previous=None, key="inference", **fields):
    body = {"model": "M", "input": text, "previous_response_id": previous, "reply": {"text": "OK"}, **fields}
    return master.post("/v1/responses", body, headers=bearer(key))


def said(fleet):
    return [each["content"] for each in fleet.chats()[-1]["messages"]]


def stored_rows(master):
    with closing(sqlite3.connect(master.folder / "router-store/hostler.db")) as store:
        return store.execute("SELECT * FROM hostler_responses").fetchall()


def test_a_chain_has_its_calls_and_not_its_instructions_on_any_replica(master, client, shared_fleet):
    calls = {"reply": {"calls": [{"name": "add", "arguments": "{}"}]}}
    with client.responses.stream(model="M", input="One", instructions="Old.", extra_body=calls) as stream:
        first = stream.get_final_response()
    home = shared_fleet.events("request")[-1]["node"]
    master.admin("drain", node_id=home).raise_for_status()
    output = [{"type": "function_call_output", "call_id": first.output[0].call_id, "output": "3"}]
    second = ask(master, output, first.id).json()
    third = ask(master, "Two", second["id"], instructions="New.")
    master.admin("resume", node_id=home).raise_for_status()
    assert (
        said(shared_fleet) == ["New.", "One", "", "3", "OK", "Two"]
        and third.headers["x-hostler-node"] != home
    )
    assert third.json()["previous_response_id"] == second["id"]
    ask(master, "A branch", second["id"])
    assert said(shared_fleet) == ["One", "", "3", "OK", "A branch"]


def test_a_response_is_its_owners_alone_and_survives_a_rotation(master):
    ann, bob = master.add_key("ann"), master.add_key("bob")
    path = f"/v1/responses/{(first := ask(master, 'One', key=ann).json())['id']}"
    for other in (bob, "admin"):
        assert ask(master, "Two", first["id"], key=other).status_code in (400, 403)
    assert ask(master, "Two", first["id"], key=bob).json()["error"]["code"] == "previous_response_not_found"
    assert (
        master.get(path, bob).status_code == master.http.delete(path, headers=bearer(bob)).status_code == 404
    )
    rotated = master.admin("keys/ann/rotate").json()["key"]
    assert master.get(path, rotated).json() == first
    master.revoke("ann").raise_for_status()
    assert master.get(path, master.add_key("ann")).status_code == 404


def test_store_false_stores_nothing(master):
    first, before = ask(master, "One").json(), stored_rows(master)
    unstored = ask(master, "Two", first["id"], store=False).json()
    ask(master, "Two", store=False, stream=True).raise_for_status()
    assert stored_rows(master) == before and ask(master, "Three", unstored["id"]).status_code == 400


def test_a_deleted_response_ends_its_chain_with_an_error(master, client):
    first = ask(master, "One").json()["id"]
    second = ask(master, "Two", first).json()["id"]
    client.responses.delete(first)
    assert [ask(master, "Three", each).status_code for each in (first, second)] == [400, 400]


def test_neither_the_store_nor_the_log_has_a_conversation_or_its_id(master):
    response_id = ask(master, SECRET, reply={"text": SECRET}).json()["id"]
    retrieved = master.get(f"/v1/responses/{response_id}", "inference")
    refused = ask(master, "Hi", response_id, key=master.add_key("cy"))
    kept = str([stored_rows(master), master.record_of(refused)]) + master.log
    assert SECRET in retrieved.text and SECRET not in kept and response_id not in kept


def test_a_chain_survives_a_restart_and_stops_at_the_limit_of_a_body(fleet):
    router = fleet.standalone({"M.model.yaml": fleet.chat_only()}, limits={"max_inference_body_mb": 0.1})
    first = ask(router, "a" * 40_000).json()["id"]
    router.stop()
    second = ask(router.start(), "b" * 40_000, first).json()["id"]
    assert [len(text) for text in said(fleet)] == [40_000, 2, 40_000]
    refused = ask(router, "c" * 40_000, second)
    assert refused.status_code == 413 and "max_inference_body_mb" in refused.text
