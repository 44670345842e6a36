import compileall
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hostler_common.config.timings import Timings
from tests.fakes.hub import FakeHub
from tests.fakes.provider import FakeProvider
from tests.support.driver import Driver, build_library
from tests.support.fleet import Fleet
from tests.support.in_process import InProcess
from tests.support.postgres import Postgres
from tests.support.processes import Forked
from tests.support.router import FAKES

REAL_PROGRAMS = {"agents", "browser", "clients", "engines", "model", "gpu"}

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")
compileall.compile_dir(FAKES, quiet=1)  # A confined fake cannot cache what it compiles.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The clients' modules last for the whole run, and the collector would walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Shows the end of each router's log with a failure, as its folder may be on a machine that is gone."""
    report = yield
    if report.failed and call.when == "call":
        for fleet in (each for each in item.funcargs.values() if isinstance(each, Fleet)):
            for router in fleet.routers:
                report.sections.append((f"the log of {router.name}", _without_requests(router.log)))
    return report


def _without_requests(log):
    """A test that polls fills the log with its requests."""
    return "\n".join([line[:400] for line in log.splitlines() if "request_id" not in line][-15:])


def _new_fleet(folder, request):
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & REAL_PROGRAMS:
        return Fleet(folder, Forked, Timings())
    return Fleet(folder, Forked if "processes" in marks else InProcess)


def _give_up(reason):
    (pytest.fail if os.environ.get("HOSTLER_TEST_EVERYTHING") else pytest.skip)(reason)


@pytest.fixture
def fleet(tmp_path, request):
    with _new_fleet(tmp_path, request) as fleet:
        yield fleet


@pytest.fixture
def hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture
def provider():
    """Ann and Bob are in the group `staff`."""
    with FakeProvider() as provider:
        for name in ("ann", "bob"):
            provider.set_account(name, ["staff"])
        yield provider


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, request):
    with _new_fleet(tmp_path_factory.mktemp("fleet"), request) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def provided():
    """The path in HOSTLER_TEST_<name>. Without it the test is skipped, unless everything must run."""

    def path(name, what):
        if value := os.environ.get(f"HOSTLER_TEST_{name}"):
            return Path(value)
        return _give_up(f"set HOSTLER_TEST_{name} to {what}")

    return path


@pytest.fixture(scope="session")
def node_program(provided):
    return provided("NODE", "Node 22, after running `npm install` in tests/real")


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    if not shutil.which("cc"):
        _give_up("install a C compiler, for the stand-in of NVIDIA's library")
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(driver_library, tmp_path):
    return Driver(driver_library, tmp_path)


@pytest.fixture
def postgres(provided):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(provided("POSTGRES", "the folder that holds initdb and pg_ctl"), folder)
        server.start()
        yield server
        server.stop()
