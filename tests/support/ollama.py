"""A real Ollama in a fleet's folder, and helpers for its API."""

import json
import os
import subprocess
from contextlib import suppress

import httpx
import psutil

from tests.support.processes import free_port, until


def objects(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(line) for line in reply.text.splitlines()]


def environment(fleet, url):
    """Servers in one fleet share their models."""
    (home := fleet.home / "ollama").mkdir(exist_ok=True)
    return {**os.environ, "HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}


class Ollama:
    def __init__(self, fleet, program, **variables):
        self.url = f"http://127.0.0.1:{free_port()}"
        self._program, self._env = program, environment(fleet, self.url) | variables
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = psutil.Process(fleet.helper([program, "serve"], env=self._env, **silent).pid)
        until(self._answers, 60)

    def _answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/version")

    def create(self, name, weights, *lines, threads=1):
        home = self._env["HOME"]
        with open(f"{home}/Modelfile", "w") as file:
            print(f"FROM {weights}", f"PARAMETER num_thread {threads}", *lines, sep="\n", file=file)
        subprocess.run(
            [self._program, "create", name], cwd=home, env=self._env, check=True, capture_output=True
        )

    def loaded(self):
        return {model["name"]: model for model in httpx.get(f"{self.url}/api/ps").json()["models"]}
