"""Each command in the manual's guides prints what they show, on hosts that are network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_tool_router.embedders import onnx_embedder

ROOT = Path(__file__).parents[2]


@pytest.mark.netns
@pytest.mark.timeout(300)
@pytest.mark.parametrize("guides", [["one-host", "agent-tools", "coding-agent"], ["team"]], ids="+".join)
def test_a_reader_can_follow_the_guide(guides, provided, node_program):
    provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file")
    provided("EMBEDDING_MODEL", "all-MiniLM-L6-v2 as a GGUF file")
    onnx_embedder()  # This downloads the model that `init` turns on, as the hosts have no way to the hub.
    from huggingface_hub.constants import HF_HUB_CACHE

    programs = Path(sys.executable), provided("LLAMA_SERVER", "a llama-server"), node_program
    path = os.pathsep.join([*(str(program.parent) for program in programs), os.environ["PATH"]])
    # With a PID namespace too, so that every process ends with the reader.
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    files = [f"docs/guides/{guide}.md" for guide in guides]
    result = subprocess.run(
        [*namespaces, sys.executable, "-m", "tests.support.guides", *files],
        cwd=ROOT,
        env={**os.environ, "PATH": path, "HF_HUB_CACHE": HF_HUB_CACHE},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "hostler serve" in result.stdout, result.stdout + result.stderr
