import pytest

from hostler_common.errors import BackendUnreachable
from hostler_mcp.redaction import Redactor
from hostler_node.engines.endpoint import Endpoint


async def test_a_request_to_a_backend_that_has_been_stopped_is_a_refusal():
    endpoint = Endpoint("llama-server", "http://127.0.0.1:1", "/health", "", Redactor([]))
    await endpoint.close()
    with pytest.raises(BackendUnreachable, match="has stopped"):
        await endpoint.fetch("GET", "/tools", None, 100)
