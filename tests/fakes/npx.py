"""npm 10's `npx -y PACKAGE HOME ...`, where every package is the fake MCP server.

Two installs at once always break the package for good, as they only sometimes do in npm.
The install of `slow` lasts until the gate `install` is open.
"""

import os
import sys
from pathlib import Path

from stage import Stage

_, _, package, *arguments = sys.argv
stage = Stage(arguments[0])
folder = stage.shared / f"npx-{package}"
if not (folder / "installed").exists():
    try:
        folder.mkdir()
    except FileExistsError:
        (folder / "broken").touch()
    print("npm warn deprecated glob@10.5.0", file=sys.stderr, flush=True)
    stage.record("install", package=package)
    if package == "slow":
        stage.wait("install")
    (folder / "installed").touch()
if (folder / "broken").exists():
    print(f"sh: 1: {package}: not found", file=sys.stderr)
    sys.exit(127)
if "slow" in arguments[1:]:
    print("Please authorize this client in a browser", file=sys.stderr, flush=True)
os.execv(
    sys.executable,
    [sys.executable, "-S", str(Path(__file__).resolve().with_name("mcp_server.py")), *arguments],
)
