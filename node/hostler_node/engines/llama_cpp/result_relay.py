"""Runs an MCP server for llama-server, which would drop all but the text of its results.

`result_relay.py COMMAND...` becomes the server. A second process stands in its output, and packs each tool
result whole into one text, which the node unpacks. This file is a program of its own, and imports only the
standard library.
"""

import json
import os
import signal
import sys
from contextlib import suppress

MARK = "hostler-packed-reply:"
MAX_LINE_BYTES = 256 * 1024 * 1024  # A longer one is passed on as it is.


def relayed_command(command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *command] if hasattr(os, "fork") else command


def packed(line: bytes) -> bytes:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        reply = json.loads(text := line.decode(errors="replace"))
        if reply["result"].keys() & {"content", "structuredContent"}:
            result = {"content": [{"type": "text", "text": MARK + text}]}
            return json.dumps({"jsonrpc": "2.0", "id": reply["id"], "result": result}).encode() + b"\n"
    return line


def _relay(source: int) -> None:
    os.close(sys.stdin.fileno())  # A write to a server that has ended must fail.
    with open(source, "rb") as lines:
        while line := lines.readline(MAX_LINE_BYTES):
            sys.stdout.buffer.write(packed(line) if b'"result"' in line else line)
            sys.stdout.buffer.flush()


def _become(command: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
    source, output = os.pipe()
    if os.fork() == 0:
        os.close(output)
        if os.fork() == 0:  # The relay is thus no child of the server, which might wait for it.
            _relay(source)
        os._exit(0)
    os.wait()
    os.dup2(output, sys.stdout.fileno())
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        _become(sys.argv[1:])
    except OSError as error:
        sys.exit(f"error: cannot run {sys.argv[1]} ({error.strerror}); check its path")
