"""What a server is told about the client behind a request, and which results that client can take. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from hostler_common.apis.mcp import CLIENT_CAPABILITIES_KEY
from hostler_common.errors import RpcError
from hostler_mcp.errors import cannot_relay
from hostler_node.scheduling.queues import NOBODY, Sender

# These are asked for inside a result. Sampling is left out, as it would spend the client's own tokens.
_RELAYED_CAPABILITIES = ("elicitation", "roots")
_ANSWERS = ("inputResponses", "requestState")


class OnProgress(Protocol):
    async def __call__(self, progress: float, total: float | None, message: str | None) -> None: ...


class ClientContext(NamedTuple):
    owner: str = ""
    takes_input_requests: bool = False
    capabilities: Mapping[str, Any] = {}
    answers: Mapping[str, Any] = {}  # to an earlier result that asked for input
    on_progress: OnProgress | None = None
    sender: Sender = NOBODY

    def prepare_result(self, result: dict[str, Any]) -> str:
        """Readies a server's result for the master. Returns why the client cannot have it, if so."""
        kind = result.pop("resultType", "complete")  # the master adds "complete" for the clients that know it
        if kind == "input_required" and self.takes_input_requests:
            result["resultType"] = kind
            return ""
        return cannot_relay(kind)


class _Params(msgspec.Struct):
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")
    inputResponses: Any = None
    requestState: Any = None


_decode_params = msgspec.json.Decoder(_Params).decode


def client_context_of(
    owner: str, sender: Sender, params: bytes, *, takes_input_requests: bool, on_progress: OnProgress | None
) -> ClientContext:
    if not takes_input_requests:
        return ClientContext(owner, on_progress=on_progress, sender=sender)
    try:
        sent = _decode_params(params or b"{}")
    except ValueError as error:
        raise RpcError(RpcError.INVALID_PARAMS, f"Invalid params: {error}") from error
    declared = (sent.meta or {}).get(CLIENT_CAPABILITIES_KEY) or {}
    return ClientContext(
        owner,
        True,
        {name: declared[name] for name in _RELAYED_CAPABILITIES if name in declared},
        {name: value for name in _ANSWERS if (value := getattr(sent, name)) is not None},
        on_progress,
        sender,
    )
