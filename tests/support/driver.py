"""Builds the stand-in for NVIDIA's library, and sets what it reports."""

import subprocess

from hostler_common.sizes import GB
from tests.support.router import FAKES, write_atomically

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST = 3, 4, 15
NOT_AVAILABLE = 2**64 - 1  # a process's memory, under Windows' display driver


def build_library(folder):
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", FAKES / "nvml.c"]
    subprocess.run(command, check=True)
    return folder


def card(name="RTX", total=24, used=0, busy=0, memory_status=0, busy_status=0, status=0):
    """Sizes are in GB."""
    return f"gpu {name} {int(total * GB)} {int(used * GB)} {busy} {memory_status} {busy_status} {status}"


def process(gpu, pid, used):
    return f"process {gpu} {pid} {NOT_AVAILABLE if used is None else int(used * GB)}"


class Driver:
    def __init__(self, library_folder, home):
        self._state = home / "nvml.txt"
        # The loader reads this as a process starts, so a forked router would not see it.
        self.env = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STATE": str(self._state)}

    def report(self, *lines):
        write_atomically(self._state, "\n".join(lines))
