"""The retry table, and what a job makes of its verdicts."""

from itertools import product

import pytest

from hostler_common.config.timings import Timings
from hostler_common.errors import Blame, Phase
from hostler_common.rpc import route_pb2
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.routing.job import Job
from hostler_master.routing.record import RequestRecord
from hostler_master.routing.retry import MAX_ATTEMPTS, MAX_ROLLOUT_MOVES, Mark, Retry, verdict_for

OPERATIONS = [field.name for field in route_pb2.Request.DESCRIPTOR.oneofs_by_name["operation"].fields]


def replicas(count, **report):
    registry = Registry(lambda: 0, Timings())
    model = route_pb2.Model(**{"local_id": "M", "identity": "i", "mcp": True, "state": "ready", **report})
    for number in range(count):
        registry.join(NodeConnection(str(number), "", "", "", route_pb2.Snapshot(models=[model])))
    return list(registry.pools["M", "i"].replicas.values())


def job(operation="infer"):
    return Job(RequestRecord("", "", "", 0), route_pb2.Request(**{operation: {}}))


@pytest.mark.parametrize(("phase", "blame"), list(product((Phase.RUNNING, Phase.ANSWERED), Blame)))
def test_a_tool_call_that_may_have_begun_is_never_sent_again(phase, blame):
    assert verdict_for("call_tool", phase, blame).retry is Retry.NO


def test_a_callers_mistake_is_not_retried_and_marks_nothing():
    verdicts = {verdict_for(operation, phase, Blame.REQUEST) for operation in OPERATIONS for phase in Phase}
    assert verdicts == {(Retry.NO, Mark.NO)}


def test_no_fault_is_tried_more_often_than_the_limit_or_runs_more_than_twice():
    for operation, phase, blame in product(OPERATIONS, Phase, Blame):
        tried, attempts = job(operation), 0
        for replica in replicas(MAX_ATTEMPTS + MAX_ROLLOUT_MOVES + 1):
            attempts += 1
            if tried.failed(replica, phase, blame, 0, evicted=False) is Retry.NO:
                break
        most = MAX_ATTEMPTS + (MAX_ROLLOUT_MOVES if blame is Blame.ROLLOUT else 0)
        assert attempts <= (2 if phase in (Phase.RUNNING, Phase.ANSWERED) else most)


@pytest.mark.parametrize(("status", "failures"), [(200, 1), (400, 0)])
def test_a_crash_counts_against_a_replica_only_if_another_serves_the_request(status, failures):
    (first, second), chat = replicas(2), job()
    chat.failed(first, Phase.RUNNING, Blame.UNKNOWN, 0, evicted=False)
    assert first.breaker.failures == 0 and not chat.may_go_to(first)
    chat.answered(second, status, 0)
    assert (first.breaker.failures, first.tool_breaker.failures) == (failures, 0)


@pytest.mark.parametrize(("phase", "blame"), [(Phase.LOADING, Blame.MODEL), (Phase.RUNNING, Blame.UNKNOWN)])
def test_a_request_that_has_evicted_goes_on_only_where_there_is_room(phase, blame):
    first, full = replicas(2, state="stopped", fits=False)
    (roomy,), chat = replicas(1, state="stopped", fits=True), job()
    assert chat.may_go_to(full)
    chat.failed(first, phase, blame, 0, evicted=True)
    assert chat.may_go_to(roomy) and not chat.may_go_to(full)
