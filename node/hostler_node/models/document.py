"""Turns a `NAME.model.yaml`, or a declaration, into what a `.kcpps` gives. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from hostler_common.spec.document import FOR_DECLARATIONS, IN_KCPPS, Document, read_document
from hostler_common.spec.hub import Reference
from hostler_node.models.kcpps import Kcpps, read_settings
from hostler_node.models.model import COMMAND, EXTERNAL, KOBOLD, LLAMA, Server

_BUILT_IN = {"llama.cpp": LLAMA, "koboldcpp": KOBOLD}


@dataclass(frozen=True)
class ServerDocument:
    """A model whose engine is not built in. Its `server` has its variables not yet filled in."""

    engine: str
    server: Server
    common: Kcpps
    reference: Reference | None  # for `hf:` weights


def parse_document(data: bytes, file: Path) -> Kcpps | ServerDocument:
    """Raises ConfigError with everything that is wrong in the file."""
    return source_of(read_document(data, str(file)), file)


def source_of(document: Document, file: Path) -> Kcpps | ServerDocument:
    """Relative paths start at `file`. Raises ConfigError."""
    kind = kind_of(document)
    given = {**document.given, "gpus": 0 if kind == EXTERNAL else document.gpus}
    # These go to the Server, with rules of their own.
    if document.engine not in _BUILT_IN:
        given.pop("weights", None)
    if kind == COMMAND:
        given.pop("args", None)
    raw = {theirs: given[ours] for ours, theirs in IN_KCPPS.items() if ours in given}
    raw |= {"backend_mode": _BUILT_IN.get(document.engine, LLAMA), "router_mcp_host": "node"}
    key_names = {theirs: ours for ours, theirs in IN_KCPPS.items()}
    common = read_settings(raw, file, key_names=key_names, warnings=list(_idle_keys(document)))
    if document.engine in _BUILT_IN:
        return common
    command = (*document.command, *document.args) if kind == COMMAND else ()
    fields = document.model_dump(include={"weights", "health", "url", "api_key", "upstream_model"})
    return ServerDocument(kind, Server(command=command, **fields), common, document.reference)


def kind_of(document: Document) -> str:
    """Its engine, by the node's name for it."""
    return _BUILT_IN.get(document.engine, document.engine)


def url_fault(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or re.search(r"[\s\\]", url):
        return "must be a URL such as http://127.0.0.1:11434/v1"
    if parts.username is not None or parts.query or parts.fragment:
        return "may hold no login, ?query or #fragment; give a key as api_key"
    if parts.path.rstrip("/").endswith(("/completions", "/embeddings", "/models", "/api")):
        return "names a route; give the server's base URL, which usually ends in /v1"
    return ""


def _idle_keys(document: Document) -> Iterator[tuple[str, str]]:
    for key in filter(document.given.__contains__, FOR_DECLARATIONS):
        yield key, "is not used in a node's own file; remove it, or give the file to `hostler model apply`"
    if document.engine == COMMAND and "context" in document.given.keys() - document.placeholders:
        yield "context", 'does not reach the server; put "{context}" where the command takes it'
