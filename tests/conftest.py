import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fleet import Fleet

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def provided():
    """The path in HOSTLER_TEST_<name>. Without it the test is skipped, unless everything must run."""

    def path(name, what):
        if value := os.environ.get(f"HOSTLER_TEST_{name}"):
            return Path(value)
        give_up = pytest.fail if os.environ.get("HOSTLER_TEST_EVERYTHING") else pytest.skip
        return give_up(f"set HOSTLER_TEST_{name} to {what}")

    return path
