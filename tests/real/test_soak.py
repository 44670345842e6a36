import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_short_soak_breaks_no_promise(provided):
    postgres = provided("POSTGRES", "the folder that holds initdb and pg_ctl")
    command = [sys.executable, "-m", "benchmarks.soak", "--minutes", "1", "--postgres", postgres]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
