"""The `--config` file of `serve` and `eval`."""

import sys
from collections.abc import Mapping
from pathlib import Path

from hostler_mcp.client_file import MAX_FILE_BYTES, parse_client_file, project_of
from hostler_mcp.definition import Finding, ServerConfig, Severity
from hostler_mcp.variables import Variables
from mcp_tool_router._variables import KEY_VARIABLE


def load_servers(path: Path, environ: Mapping[str, str], *, needs_all: bool = False) -> list[ServerConfig]:
    """Returns the servers that can run, and warns of the rest. Raises ValueError if too few are left."""
    try:
        with path.open("rb") as handle:
            parsed = parse_client_file(handle.read(MAX_FILE_BYTES + 1))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    project = project_of(path.absolute())
    variables = Variables(
        environ,
        project or path.absolute().parent,
        is_withheld=lambda name, _: name == KEY_VARIABLE,
        # Settings in the home folder are for all work.
        starts_in_workspace=project not in (None, Path.home()),
        input_defaults=parsed.input_defaults,
    )
    servers = variables.fill_all(parsed.servers)

    def describe(finding: Finding) -> str:
        server = f"server {finding.server!r}: " if finding.server else ""
        return f"{path}: {server}{finding.key}: {finding.message}"

    errors = [finding for finding in servers.findings if finding.severity is not Severity.WARNING]
    if errors and (needs_all or not servers.usable):
        raise ValueError("\n".join(map(describe, errors)))
    if not servers.usable:
        raise ValueError(f"{path}: its mcpServers has no enabled server; add or enable one")
    for finding in servers.findings:
        print(f"warning: {describe(finding)}", file=sys.stderr)
    return list(servers.usable.values())
