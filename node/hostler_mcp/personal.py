"""The parts of a definition that differ for each owner: `${secret:NAME}` and `${personFolder}`. No I/O.

They are marked when the file's other variables are filled in, so that no variable's value can pass for one.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from hostler_mcp.definition import ServerConfig

# Unicode keeps this code point for a program's own use.
_EDGE = "\ufdd0"
_MARK = re.compile(f"{_EDGE}([^{_EDGE}]*){_EDGE}")

FOLDER_MARK = _EDGE + _EDGE


def secret_mark(name: str) -> str:
    return f"{_EDGE}{name}{_EDGE}"


def secret_names(server: ServerConfig) -> list[str]:
    texts = [*server.env.values(), *server.headers.values()]
    return sorted({name for text in texts for name in _MARK.findall(text) if name})


def has_marks(server: ServerConfig) -> bool:
    return _EDGE in "".join([*server.args, server.cwd or "", *server.env.values(), *server.headers.values()])


def for_owner(server: ServerConfig, secrets: Mapping[str, str], folder: str) -> ServerConfig:
    """Fills in the marks. A secret that is not given becomes empty."""

    def filled(text: str) -> str:
        return _MARK.sub(lambda found: secrets.get(found[1], "") if found[1] else folder, text)

    return replace(
        server,
        args=list(map(filled, server.args)),
        cwd=server.cwd and filled(server.cwd),
        env={name: filled(text) for name, text in server.env.items()},
        headers={name: filled(text) for name, text in server.headers.items()},
    )
