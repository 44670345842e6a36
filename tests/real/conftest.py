import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def node_js(node_program):
    here = Path(__file__).parent
    return lambda *arguments: subprocess.run(
        [node_program, *arguments], cwd=here, capture_output=True, text=True
    )


@pytest.fixture(scope="session")
def split_model(provided, tmp_path_factory):
    """A folder that holds the real model as two shards."""
    tool = provided("OLD_LLAMA_SERVER", "a llama-server in PREFIX/bin").with_name("llama-gguf-split")
    folder = tmp_path_factory.mktemp("split")
    weights = provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file")
    command = [tool, "--split", "--split-max-size", "100M", weights, folder / "smol-Q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder
