"""Finds the files and folders that a child's arguments and variables give it. It blocks."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from hostler_node.sandbox.landlock import FileAccess
from hostler_node.sandbox.protected import SYSTEM_FOLDERS, home

_SEARCH_PATHS = re.compile(r"(PYTHON|NODE_|CLASS|(DY)?LD_LIBRARY_)?PATH")
_WEIGHTS = (".gguf", ".safetensors", ".bin", ".pt", ".jinja")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


def given_paths(
    words: Iterable[str],
    env: Mapping[str, str],
    cwd: Path,
    model_files: Container[Path],
    *,
    is_personal: bool = False,
) -> Iterator[tuple[Path, FileAccess]]:
    """Yields each path in a command and its variables, with its access. `model_files` are only read.

    A personal server cannot write beside its script, where every owner's process would find the data.
    """
    values = (value for name, value in env.items() if not _SEARCH_PATHS.fullmatch(name))
    for word in dict.fromkeys(part for text in (*words, *values) for part in _parts(text)):
        path = Path(os.path.normpath(cwd / os.path.expanduser(word)))
        yield from (
            [(path, FileAccess.READ)] if path in model_files else _access_to(path, "/" in word, is_personal)
        )


def _parts(text: str) -> list[str]:
    """Returns what may be a path in a text: all of it, a flag's value, part of a URL, or one word."""
    in_local_urls = re.findall(r"://(/[^\s?]*)", text)
    pieces = re.split(r"""[\s=,:;'"]+""", re.sub(r"://\S*", " ", text))
    # SQLAlchemy reads three slashes as a relative path, and four as an absolute one.
    found = [text, text.partition("=")[2], *(url[1:] for url in in_local_urls), *in_local_urls]
    found += [piece for piece in pieces if len(piece) > 1 and ("/" in piece or "." in piece[1:])]
    return [re.sub("^/+", "/", part) for part in found if part and "\0" not in part and len(part) < 4096]


def _access_to(path: Path, looks_like_path: bool, is_personal: bool) -> Iterator[tuple[Path, FileAccess]]:
    if os.path.isdir(path):
        yield path, FileAccess.WRITE
        return
    exists = os.path.exists(path)
    if path.suffix.lower() in _WEIGHTS and exists:
        yield path, FileAccess.READ
        return
    if exists:
        is_program = path.suffix.lower() in _SCRIPTS or os.access(path, os.X_OK)
        yield path, FileAccess.READ if is_program or _is_system(path) else FileAccess.WRITE
        if is_program and is_personal:
            return
    # A file is made, replaced or journalled in its folder.
    folder = path.parent
    if (exists or looks_like_path) and folder not in (Path("/"), home()) and not _is_system(folder):
        yield folder, FileAccess.WRITE


def _is_system(path: Path) -> bool:
    return any(map(Path(os.path.realpath(path)).is_relative_to, SYSTEM_FOLDERS))
