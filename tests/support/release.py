"""An earlier release of Hostler, built from git history and installed beside the present code."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import spawned

# One commit for each release that later ones must work with.
RELEASES = ["0185a14"]
CHECKOUT = Path(__file__).parents[2]


def is_in_history(commit):
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    return (CHECKOUT / ".git").exists() and subprocess.run(command, cwd=CHECKOUT).returncode == 0


class Release:
    """It shares this environment's third-party packages, so installing it needs no network."""

    def __init__(self, commit, folder):
        archive, self.packages = folder / "hostler.tar.gz", folder / "packages"
        export = ["git", "archive", "--prefix=hostler/", f"--output={archive}", commit]
        subprocess.run(export, cwd=CHECKOUT, check=True)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", self.packages, archive]
        subprocess.run([*install, "--no-deps", "--no-index", "--no-build-isolation"], check=True)
        self._env = {"PYTHONPATH": str(self.packages)}
        found = self.python("-c", "import hostler_cli; print(hostler_cli.__file__)")
        assert found.startswith(str(self.packages)), found

    def launch(self, arguments, env, log, prefix=()):
        """For a Router's `launcher`."""
        return spawned(arguments, env | self._env, log, prefix)

    def python(self, *arguments):
        return subprocess.check_output([sys.executable, *arguments], env=os.environ | self._env, text=True)
