"""A waiting model's weights are read while the model before it finishes."""

import os
from pathlib import Path

import pytest

from hostler_common.sizes import MB
from tests.support.processes import Forked, until
from tests.support.router import content

SIZE = 64 * MB


def bytes_read(router):
    return int(Path(f"/proc/{router.process.pid}/io").read_text().split()[1])


@pytest.mark.parametrize("size", [SIZE, 2**42])
def test_they_are_read_ahead_only_if_they_fit_in_ram(fleet, size):
    os.truncate(weights := fleet.weights("next"), size)
    router = fleet.standalone({"A": {}, "B": {"model_param": weights}}, launch=Forked)
    running = fleet.later(router.chat, "A", {"gate": "end"}, "done")
    fleet.wait_for("request")
    before, waiting = bytes_read(router), fleet.later(router.chat, "B")
    router.row(local_id="B", queued=1)
    if size == SIZE:
        until(lambda: bytes_read(router) - before >= SIZE)
    assert fleet.loads() == ["A"]
    fleet.open("end")
    assert content(running.result()) and content(waiting.result())
    assert bytes_read(router) - before < 2 * SIZE
