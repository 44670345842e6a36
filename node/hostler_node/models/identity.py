"""Decides what makes two replicas one model. No I/O."""

from collections.abc import Mapping
from pathlib import PureWindowsPath

from hostler_node.models.kcpps import Kcpps, Settings
from hostler_node.system.digest import digest


def weights_digest(settings: Settings, fingerprints: Mapping[str, list[str]]) -> str:
    """`fingerprints` has the fingerprint or URL of each file, by key. A draft model changes no answer."""
    if not settings.has_weights:
        return ""
    parts = [fingerprints.get(key, []) for key in ("model_param", "embeddingsmodel", "mmproj", "lora")]
    return digest([parts, settings.loramult if settings.lora else None])


def facets(
    source: Kcpps, fingerprints: Mapping[str, list[str]], backend: str, tool_host: str
) -> dict[str, str]:
    """A digest for each thing that counts, so that a master can name a difference without seeing it."""
    settings = source.settings
    if settings.router_identity:
        return {"router_identity": digest(settings.router_identity)}
    servers = {}
    for name, written in source.own.written.items():  # variables count by their text, so secrets may differ
        servers[name] = {key: value for key, value in written.items() if value not in ([], {})}
        if isinstance(command := written.get("command"), str):
            servers[name]["command"] = PureWindowsPath(command).name  # splits on both slashes
    adapter = settings.chatcompletionsadapter if backend == "kobold" else "AutoGuess"
    # Stored identities were made without this facet, so it is there only when it is used.
    toolsets = {"router_toolsets": digest(settings.router_toolsets)} if settings.router_toolsets else {}
    return {
        "weights": digest(weights_digest(settings, fingerprints)),
        "backend_mode": digest(backend if settings.has_weights else None),
        "contextsize": digest(max(settings.contextsize, 0)),
        "chat_template": digest([fingerprints.get("jinjatemplate"), adapter]),
        "jinja_kwargs": digest(settings.jinja_kwargs),
        "router_mcp_host": digest(tool_host if servers else None),
        "mcp_servers": digest(servers),
        **toolsets,
    }
