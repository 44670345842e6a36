"""Decides what makes two replicas one model. No I/O.

Stores hold a digest of these names and values, so neither can change. The names are those of a `.kcpps`.
"""

from collections.abc import Mapping
from pathlib import PureWindowsPath

from hostler_common.spec.engines import ENGINE_INFO
from hostler_common.spec.model_spec import ModelSpec
from hostler_node.readers.kcpps_servers import as_written
from hostler_node.system.digest import digest


def identity_parts(
    spec: ModelSpec, weights_digest: str, fingerprints: Mapping[str, list[str]]
) -> dict[str, str]:
    """Returns a digest of each part, so that a master can name a difference without seeing its value."""
    if spec.identity:
        return {"router_identity": digest(spec.identity)}
    servers = {}
    # Variables count by their text, so that replicas may have different secrets.
    for name, written in as_written(spec.tools.servers).items():
        servers[name] = {key: value for key, value in written.items() if value not in ([], {})}
        if isinstance(command := written.get("command"), str):
            servers[name]["command"] = PureWindowsPath(command).name  # splits on both slashes
    # Stored identities were made without these parts, so each is there only when it is used.
    optional = {"router_toolsets": spec.tools.toolsets, "router_system_prompt": spec.policy.system_prompt}
    return {
        "weights": digest(weights_digest),
        "backend_mode": digest(ENGINE_INFO[spec.engine].backend_mode if spec.engine else None),
        "contextsize": digest(max(spec.origin.before_flags.get("context", spec.context), 0)),
        "chat_template": digest([fingerprints.get("chat_template"), spec.chat_format]),
        "jinja_kwargs": digest(spec.policy.template_kwargs),
        "router_mcp_host": digest(spec.tools.host if servers else None),
        "mcp_servers": digest(servers),
        **{name: digest(value) for name, value in optional.items() if value},
    }
