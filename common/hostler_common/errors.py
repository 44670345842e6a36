"""Every error that Hostler raises.

HostlerError
├── ConfigError         a file needs editing
├── StartupError        a port, folder or program is not usable
├── StoreError          the database did not answer
│   └── CommitInDoubt   it had been told to commit
├── ServerError         an MCP server failed a request; its branch is in `hostler_mcp.errors`
├── LinkDown            a stream between master and node ended
│   ├── ProtocolError   the peer broke the rules of the node route
│   ├── AddressRefused  the master does not accept nodes from this address
│   └── WrongToken      the master does not accept this cluster token
└── RequestError             one request cannot be served
    ├── BadRequest
    │   └── WrongKindOfModel, PromptTooLong, PreviousResponseNotFound
    ├── OverLimit
    │   └── QuotaSpent
    ├── Forbidden, MethodNotAllowed, SlowRequest, Conflict, TooLarge
    ├── UnsupportedEncoding, IdempotencyMismatch, Cancelled, SetupNeeded
    ├── Unauthorized
    │   └── UnknownCredential, KeyRevoked, KeyExpired, SignInNeeded
    ├── NotFound
    │   └── UnsupportedRoute
    ├── RpcError        carries its own JSON-RPC code
    │   └── UnknownTool
    ├── BackendFailed
    │   ├── BackendUnreachable
    │   └── NodeLost
    ├── Unavailable
    │   ├── QueueFull, Downloading, BlockedByPinnedModels, Unconfirmed, ProviderUnavailable
    │   └── StaleModel
    └── DeadlineExceeded
"""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class HostlerError(Exception):
    pass


@dataclass(frozen=True)
class Problem:
    """One thing wrong in a file. The message includes the remedy and never a secret."""

    file: str
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.key, self.message) if part)


class ConfigError(HostlerError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


class StartupError(HostlerError):
    pass


class StoreError(HostlerError):
    pass


class CommitInDoubt(StoreError):
    pass


class LinkDown(HostlerError):
    pass


class ProtocolError(LinkDown):
    pass


class AddressRefused(LinkDown):
    pass


class WrongToken(LinkDown):
    pass


class Phase(StrEnum):
    """How far a request had come when it failed."""

    NOT_SENT = "not sent"
    QUEUED = "queued"
    LOADING = "loading"
    RUNNING = "running"  # it may have reached a backend or a tool
    ANSWERED = "answered"  # by a backend, with an error status


class Blame(StrEnum):
    """Who caused a failure."""

    REQUEST = "request"
    REPLICA = "replica"
    MODEL = "model"
    NOBODY = "nobody"  # the node is busy, or has just changed
    ROLLOUT = "rollout"  # the node has just changed to another version of a declaration, or back
    UNKNOWN = "unknown"  # the request or the replica


class RequestError(HostlerError):
    """An error that ends one request. Its phase and its blame decide whether the request is retried.

    Its message may reach status, the history and the log. Its quote is what a backend or a tool server
    said, which may repeat the request, and so goes to the caller alone.
    """

    status = 500
    code = "internal_error"
    phase = Phase.NOT_SENT
    blame = Blame.REQUEST
    challenge = ""  # It is the WWW-Authenticate header, where that says more than `Bearer`.

    def __init__(
        self,
        message: str,
        *,
        phase: Phase | None = None,
        blame: Blame | None = None,
        quote: str = "",
        lacks: Sequence[Any] = (),
    ) -> None:
        super().__init__(message)
        self.lacks = lacks  # For SetupNeeded, these are the route's `Lack` messages.
        self.quote = quote
        self.phase = phase or self.phase
        self.blame = blame or self.blame

    def reworded(self, message: str) -> "RequestError":
        return type(self)(message, phase=self.phase, blame=self.blame, quote=self.quote)

    @property
    def for_caller(self) -> str:
        return f"{self}: {self.quote}" if self.quote else str(self)


class BadRequest(RequestError):
    status, code = 400, "invalid_request"


class WrongKindOfModel(BadRequest):
    """The model cannot do what the route is for, though another might."""


class PromptTooLong(BadRequest):
    code = "context_length_exceeded"  # Agents know this code, and shorten their history.


class PreviousResponseNotFound(BadRequest):
    code = "previous_response_not_found"


class Unauthorized(RequestError):
    status, code = 401, "unauthorized"


class UnknownCredential(Unauthorized):
    """This master does not know it, though another may have just issued it."""


class SignInNeeded(Unauthorized):
    code = "sign_in_needed"


class KeyRevoked(Unauthorized):
    code = "key_revoked"


class KeyExpired(Unauthorized):
    code = "key_expired"


class Forbidden(RequestError):
    status, code = 403, "forbidden"


class NotFound(RequestError):
    status, code = 404, "not_found"


class UnsupportedRoute(NotFound):
    code = "route_not_supported"


class MethodNotAllowed(RequestError):
    status, code = 405, "method_not_allowed"

    def __init__(self, message: str, *, allow: str = "POST") -> None:
        super().__init__(message)
        self.allow = allow


class SlowRequest(RequestError):
    status, code = 408, "request_timeout"


class Conflict(RequestError):
    status, code = 409, "conflict"


class SetupNeeded(RequestError):
    """A personal MCP server lacks its owner's secret or sign-in, so nothing has run."""

    status, code = 412, "setup_needed"


class TooLarge(RequestError):
    status, code = 413, "request_too_large"


class UnsupportedEncoding(RequestError):
    status, code = 415, "unsupported_encoding"


class IdempotencyMismatch(RequestError):
    status, code = 422, "idempotency_key_reused"


class Cancelled(RequestError):
    """Its client has asked for it to be stopped, and may still be listening."""

    status, code = 499, "cancelled"
    phase = Phase.RUNNING


class OverLimit(RequestError):
    status, code = 429, "rate_limit_exceeded"

    def __init__(self, message: str, *, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaSpent(OverLimit):
    """A limit that lasts for hours, so that a client should stop and not wait."""

    code = "insufficient_quota"


class RpcError(RequestError):
    code = "rpc_error"

    PARSE = -32700
    INVALID_REQUEST = -32600
    UNKNOWN_METHOD = -32601
    INVALID_PARAMS = -32602
    RESOURCE_NOT_FOUND = -32002  # before 2026-07-28, which uses INVALID_PARAMS
    CANCELLED = -32800
    HEADER_MISMATCH = -32020
    MISSING_CAPABILITY = -32021
    UNSUPPORTED_VERSION = -32022

    def __init__(self, rpc_code: int, message: str, *, status: int = 400, data: Any = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code
        self.status = status
        self.data = data

    def as_object(self) -> dict[str, Any]:
        error = {"code": self.rpc_code, "message": str(self)}
        return error if self.data is None else {**error, "data": self.data}


class UnknownTool(RpcError):
    def __init__(self, name: str) -> None:
        super().__init__(RpcError.INVALID_PARAMS, f"Unknown tool: {name[:200]}")


class BackendFailed(RequestError):
    status, code = 502, "backend_error"
    blame = Blame.UNKNOWN


class BackendUnreachable(BackendFailed):
    code = "backend_unreachable"
    blame = Blame.REPLICA


class NodeLost(BackendFailed):
    code = "node_lost"
    blame = Blame.REPLICA


class Unavailable(RequestError):
    status, code = 503, "unavailable"
    phase, blame = Phase.QUEUED, Blame.NOBODY


class QueueFull(Unavailable):
    code = "queue_full"


class Unconfirmed(Unavailable):
    """The store fell silent while it saved a change, which may therefore take effect."""

    code = "change_unconfirmed"


class ProviderUnavailable(Unavailable):
    """The sign-on provider gave no answer that can be used. That says nothing about the person."""

    code = "provider_unavailable"


class Downloading(Unavailable):
    code = "model_downloading"
    retry_after: float = 10


class BlockedByPinnedModels(Unavailable):
    """Pinned models leave no room. A key that may not see their names is given a message without them."""

    @staticmethod
    def describe(model: str, pinned: str = "") -> str:
        beside = f"the pinned {pinned}" if pinned else "a pinned model"
        return f"{model} cannot fit beside {beside}; unload or unpin one, or lower its replicas"


class StaleModel(Unavailable):
    """The master's picture of the replica was out of date, and the same replica may do a moment later."""

    code = "model_changed"
    phase = Phase.NOT_SENT


class DeadlineExceeded(RequestError):
    status, code = 504, "deadline_exceeded"


def reply_too_large(what: str, limit: int) -> BackendFailed:
    """Returns an error that blames the request, as every replica's reply would be as large."""
    message = f"{what} is over the limit of {limit} bytes"
    return BackendFailed(message, phase=Phase.RUNNING, blame=Blame.REQUEST)


def _family(kind: type[RequestError]) -> Iterator[type[RequestError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


_NEVER_FROM_A_NODE = (RpcError, MethodNotAllowed, OverLimit)
_BY_NAME = {kind.__name__: kind for kind in _family(RequestError) if not issubclass(kind, _NEVER_FROM_A_NODE)}


def error_class(name: str) -> type[RequestError]:
    return _BY_NAME.get(name, BackendFailed)


def drop_frames(error: BaseException | None) -> None:
    """Frees the variables of the calls that a handled error passed through, such as a request's body.

    A frame that holds the error itself makes a cycle, which the collector may leave for hours.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
