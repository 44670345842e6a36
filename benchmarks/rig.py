"""A master and a node as a user starts them, in front of the fast fake backend."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.fleet import Fleet
from tests.support.processes import spawned
from tests.support.router import FAKES

FAST = [sys.executable, str(FAKES / "fast.py")]


@contextmanager
def new_fleet():
    with tempfile.TemporaryDirectory(prefix="hostler-") as folder, Fleet(Path(folder), spawned) as fleet:
        yield fleet


def fast_llama(fleet):
    """The `llama` section of a node whose llama-server is the fast fake."""
    program = fleet.home / "fast-llama"
    program.write_text(f'#!/bin/sh\nexec "{FAST[0]}" "{FAST[1]}" "$@"\n')
    program.chmod(0o755)
    return {"binary_path": str(program)}


def process_of(router):
    return psutil.Process(router.process.pid)
