import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def node_program(provided):
    return provided("NODE", "Node 22, after running `npm install` in tests/real")


@pytest.fixture
def node_js(node_program):
    here = Path(__file__).parent
    return lambda *arguments: subprocess.run(
        [node_program, *arguments], cwd=here, capture_output=True, text=True
    )
