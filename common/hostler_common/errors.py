"""Every error that Hostler raises.

HostlerError
├── ConfigError         a file needs editing
├── StartupError        a port, folder or program is not usable
├── StoreError          the database did not answer
├── LinkDown            a stream between master and node ended
│   └── ProtocolError   the peer broke the rules of the node route
└── Refusal             one request cannot be served
    ├── BadRequest, Unauthorized, Forbidden, MethodNotAllowed, SlowRequest, Conflict, TooLarge
    ├── NotFound
    │   └── UnsupportedRoute
    ├── RpcError        carries its own JSON-RPC code
    ├── BackendFailed
    │   ├── BackendUnreachable
    │   └── NodeLost
    ├── Unavailable
    │   ├── QueueFull
    │   └── StaleModel
    └── DeadlineExceeded
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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


class LinkDown(HostlerError):
    pass


class ProtocolError(LinkDown):
    pass


class Refusal(HostlerError):
    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, started: bool = False) -> None:
        super().__init__(message)
        # Whether the work may have begun. A tool call that may have begun is never sent again.
        self.started = started


class BadRequest(Refusal):
    status, code = 400, "invalid_request"


class Unauthorized(Refusal):
    status, code = 401, "unauthorized"


class Forbidden(Refusal):
    status, code = 403, "forbidden"


class NotFound(Refusal):
    status, code = 404, "not_found"


class UnsupportedRoute(NotFound):
    code = "route_not_supported"


class MethodNotAllowed(Refusal):
    status, code = 405, "method_not_allowed"

    def __init__(self, message: str, *, allow: str = "POST", started: bool = False) -> None:
        super().__init__(message, started=started)
        self.allow = allow


class SlowRequest(Refusal):
    status, code = 408, "request_timeout"


class Conflict(Refusal):
    status, code = 409, "conflict"


class TooLarge(Refusal):
    status, code = 413, "request_too_large"


class RpcError(Refusal):
    code = "rpc_error"

    PARSE = -32700
    INVALID_REQUEST = -32600
    UNKNOWN_METHOD = -32601
    INVALID_PARAMS = -32602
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


class BackendFailed(Refusal):
    status, code = 502, "backend_error"


class BackendUnreachable(BackendFailed):
    code = "backend_unreachable"


class NodeLost(BackendFailed):
    code = "node_lost"


class Unavailable(Refusal):
    status, code = 503, "unavailable"


class QueueFull(Unavailable):
    code = "queue_full"


class StaleModel(Unavailable):
    code = "model_changed"


class DeadlineExceeded(Refusal):
    status, code = 504, "deadline_exceeded"


def _family(kind: type[Refusal]) -> Iterator[type[Refusal]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


_BY_CODE = {kind.code: kind for kind in _family(Refusal) if kind is not RpcError}


def refusal_from_code(code: str, message: str, *, started: bool) -> Refusal:
    """Rebuild a refusal that crossed the node route."""
    return _BY_CODE.get(code, BackendFailed)(message, started=started)
