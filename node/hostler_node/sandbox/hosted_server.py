"""Confines an MCP server that an engine starts, and then becomes it: `hosted_server.py NAME COMMAND...`.

The server would otherwise share its engine's access, which covers the engine's key and the other servers'
secrets. This file is a program of its own, and imports only the standard library and `landlock`.
"""

import json
import os
import signal
import sys

if __name__ == "__main__":
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", ".."))

from hostler_node.sandbox import landlock

RULES_VARIABLE = "ROUTER_SANDBOX"  # names a file with the grants and the environment of each server


def confined_command(name: str, command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, name, *command]


def _become(name: str, command: list[str]) -> None:
    with open(os.environ.pop(RULES_VARIABLE), "rb") as file:
        rules = json.load(file)[name]
    environment = {key: value for key, value in (os.environ | rules["env"]).items() if value is not None}
    landlock.confine(rules["grants"], landlock.version())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    try:
        _become(sys.argv[1], sys.argv[2:])
    except OSError as error:
        sys.exit(f"error: cannot run {sys.argv[2]} ({error.strerror}); check its path")
    except KeyError:
        sys.exit("error: this file of MCP servers works only for an engine that Hostler starts")
