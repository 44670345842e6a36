"""How a request to an MCP server fails. The session translates the SDK's errors into these.

ServerError
├── NotReceived     it is safe to send again, in a new session
│   └── Unreachable
├── NotRunning      no session could be opened in time
├── ConnectionLost  it may have run
├── HttpFailure     an HTTP error status, with no JSON-RPC error for the caller
├── UnusableReply
└── Answered        with a JSON-RPC error
"""

from typing import Any

from hostler_common.errors import HostlerError


class ServerError(HostlerError):
    pass


class NotReceived(ServerError):
    pass


class Unreachable(NotReceived):
    pass


class NotRunning(ServerError):
    pass


class ConnectionLost(ServerError):
    pass


class HttpFailure(ServerError):
    def __init__(self, status: int, detail: str = "", challenge: str = "") -> None:
        remedy = _REMEDIES.get(status, "see the server's own log")
        super().__init__(f"answered HTTP {status}{f' ({detail})' if detail else ''}; {remedy}")
        self.status = status
        self.detail = detail
        self.challenge = challenge  # It is the reply's WWW-Authenticate.

    @property
    def asks_for_credentials(self) -> bool:
        return self.status == 401 or (self.status == 403 and "insufficient_scope" in self.challenge)


class UnusableReply(ServerError):
    pass


class Answered(ServerError):
    def __init__(self, error: dict[str, Any], status: int = 200) -> None:
        super().__init__(error["message"])
        self.error = error
        self.code: int = error["code"]
        self.status = status


def unreachable(cause: str) -> Unreachable:
    return Unreachable(f"cannot be reached ({cause or 'timed out'}); start it, or correct its url")


def cannot_relay(result_type: Any) -> str:
    """Returns why a client that takes only final results cannot use this one, or "" if it can."""
    if result_type == "input_required":
        return "its server asks for more input, which needs MCP 2026-07-28 in the client"
    return (
        "" if result_type in ("complete", None) else "its server answers with a task, which needs a session"
    )


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


_REMEDIES = {
    401: 'give it a valid token in "headers", such as {"Authorization": "Bearer ${TOKEN}"}',
    403: 'the token in its "headers" is missing or lacks the right',
    **dict.fromkeys((404, 405), "check the path in its url, which often ends in /mcp or /sse"),
    407: "put the proxy's login in HTTPS_PROXY",
    429: "it is limiting requests, so retry later",
}
