import os
import subprocess
import sys

# It runs in a new process, whose peak no other test has raised.
DERIVE_IN_THREADS = """
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from hostler_common.config.credentials import derive_key

def peak_kib():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

before = peak_kib()
with ThreadPoolExecutor(4) as threads:
    list(threads.map(derive_key, "abcd", ["store"] * 4))
print((peak_kib() - before) / 1024)
"""


def test_threads_that_derive_keys_at_once_take_the_memory_of_one():
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**21)}  # as in `hostler serve`, so freed memory goes
    rise_mib = float(subprocess.check_output([sys.executable, "-c", DERIVE_IN_THREADS], env=env))
    assert 12 < rise_mib < 24  # One run of scrypt takes 16 MiB.
