import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.errors import RpcError
from hostler_master.api.mcp import envelope as mcp_envelope
from hostler_master.api.mcp import results as mcp_results
from tests.support.router import rpc_request
from tests.units.test_bodies import documents, objects

VERSION = "io.modelcontextprotocol/protocolVersion"


def check(body, headers=None):
    sent = {name.lower().encode(): value.encode() for name, value in (headers or {}).items() if value}
    return mcp_envelope.check(mcp_envelope.decode(json.dumps(body).encode()), sent)


def refusal(body, headers=None):
    with pytest.raises(RpcError) as caught:
        check(body, headers)
    return caught.value.status, caught.value.rpc_code


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        ({"id": None}, {}, (400, -32600)),
        ({"jsonrpc": "1.0"}, {}, (400, -32600)),
        ({"params": {"name": "add"}}, {}, (400, -32602)),
        ({}, {"Mcp-Method": ""}, (400, -32020)),
        ({}, {"Mcp-Name": "Add"}, (400, -32020)),
        ({}, {"MCP-Protocol-Version": ""}, (400, -32020)),
        ({"method": "ping"}, {"Mcp-Method": "ping"}, (404, -32601)),
        ({"method": "initialize"}, {"Mcp-Method": "initialize"}, (404, -32601)),
    ],
)
def test_modern_faults_have_their_status_and_code(body, headers, expected):
    good_body, good_headers = rpc_request("tools/call", {"name": "add"}, modern=True)
    assert check(good_body, good_headers).modern
    assert refusal(good_body | body, good_headers | headers) == expected


def test_an_unknown_modern_version_is_told_the_supported_ones():
    body, headers = rpc_request("tools/list", modern=True)
    body["params"]["_meta"][VERSION] = headers["MCP-Protocol-Version"] = "2099-01-01"
    assert refusal(body, headers) == (400, -32022)


def test_legacy_faults_in_a_well_formed_request_travel_with_status_200():
    assert refusal(rpc_request("resources/subscribe")[0]) == (200, -32601)
    assert refusal(rpc_request("tools/list", {"cursor": ""})[0]) == (200, -32602)
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t", "\xff": 1}}'
    with pytest.raises(RpcError, match="Invalid params"):
        mcp_envelope.check(mcp_envelope.decode(body), {})


@pytest.mark.parametrize(
    ("asked", "given_back"), [("2024-11-05", "2024-11-05"), ("1999", "2025-11-25"), ([], "2025-11-25")]
)
def test_initialize_echoes_a_version_that_we_serve(asked, given_back):
    message = check(rpc_request("initialize", {"protocolVersion": asked})[0])
    assert json.loads(mcp_results.handshake_result(message))["result"]["protocolVersion"] == given_back


@given(st.integers() | st.text(), objects, objects, st.booleans())
def test_ids_arguments_and_results_pass_through_exactly(request_id, arguments, extras, modern):
    message = check(
        *rpc_request("tools/call", {"name": "t", "arguments": arguments}, id=request_id, modern=modern)
    )
    result = {**extras, "content": [{"type": "text", "text": ""}], "structuredContent": arguments}
    reply = json.loads(mcp_results.call_result(message, json.dumps(result).encode()))
    assert json.loads(bytes(message.params))["arguments"] == arguments and reply["id"] == request_id
    assert reply["result"].items() >= result.items() and ("resultType" in reply["result"]) == modern


@given(
    st.sampled_from(["initialize", "ping", "server/discover", "tools/list", "tools/call"]),
    st.booleans(),
    st.dictionaries(st.sampled_from(["jsonrpc", "id", "method", "params", "result"]), documents, max_size=2),
    st.dictionaries(
        st.sampled_from(["name", "arguments", "cursor", "protocolVersion", "_meta"]), documents, max_size=2
    ),
)
def test_any_damage_gives_a_message_or_a_json_rpc_error(method, modern, outer, inner):
    body, headers = rpc_request(method, {"name": "t"}, modern=modern)
    body = body | {"params": body["params"] | inner} | outer
    try:
        message = check(body, headers)
    except RpcError as error:
        assert error.status in (200, 400, 404) and error.rpc_code < -32000
    else:
        assert message is None or json.loads(mcp_results.handshake_result(message))["id"] == body["id"]


@pytest.mark.parametrize(
    ("structured", "texts", "expected"),
    [
        ([1, {"a": 2}], [], ['[1,{"a":2}]']),
        ([1, 2], ["Found two"], ["Found two", "[1,2]"]),
        ([1, 2], ["[\n  1,\n  2\n]"], ["[\n  1,\n  2\n]"]),
        (7, [], ["7"]),
        ({"a": 1}, [], ['{"a":1}']),
        ({"a": 1}, ["Found one"], ["Found one"]),
        (None, [], []),
    ],
)
def test_a_legacy_client_gets_as_text_what_it_cannot_get_as_structure(structured, texts, expected):
    result = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    message = check(*rpc_request("tools/call", {"name": "t"}))
    reply = json.loads(mcp_results.call_result(message, json.dumps(result).encode()))["result"]
    assert [part["text"] for part in reply["content"]] == expected
    assert ("structuredContent" in reply) == isinstance(structured, dict)
