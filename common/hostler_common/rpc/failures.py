"""Carries a request's error over the node route."""

from hostler_common.errors import BackendFailed, Blame, Phase, RequestError, error_class
from hostler_common.rpc.route_pb2 import Failure

MAX_MESSAGE = 2000


def failure_of(error: RequestError) -> Failure:
    return Failure(
        kind=type(error).__name__,
        message=str(error)[:MAX_MESSAGE],
        quote=error.quote,
        phase=error.phase,
        blame=error.blame,
        lacks=error.lacks,
    )


def error_of(failure: Failure) -> RequestError:
    try:
        phase, blame = Phase(failure.phase), Blame(failure.blame)
    except ValueError:
        return BackendFailed("the node sent a malformed failure", phase=Phase.RUNNING)
    return error_class(failure.kind)(
        failure.message, phase=phase, blame=blame, quote=failure.quote, lacks=failure.lacks
    )
