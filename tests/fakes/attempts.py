"""What a fake tries on a test's behalf, to show what its sandbox allows."""

import os
import socket
from pathlib import Path


def _connect(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)


ACTS = {
    "read": lambda path: Path(path).read_bytes(),
    "append": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_APPEND)),
    "create": lambda path: Path(path).write_text("made"),
    "truncate": lambda path: os.truncate(path, 0),
    "empty": lambda path: os.close(os.open(path, os.O_RDONLY | os.O_TRUNC)),
    "remove": os.remove,
    "rename": lambda path: os.rename(path, f"{path}-moved"),
    "link": lambda path: os.link(path, Path(os.environ["TMPDIR"], "link")),
    "connect": _connect,
    "signal": lambda pid: os.kill(int(pid), 0),
}


def allowed(attempts):
    """The pairs, of an act and its target, that succeed. A missing target is the test's mistake."""
    done = []
    for act, target in attempts:
        try:
            ACTS[act](os.path.expandvars(target))
            done.append([act, target])
        except FileNotFoundError:
            done.append(["missing", target])
        except OSError:
            pass
    return done
