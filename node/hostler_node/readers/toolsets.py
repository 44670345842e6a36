"""Turns a `NAME.mcp.json`, which is an MCP client's config, into a model that only has tools. It blocks."""

from dataclasses import dataclass, replace
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_mcp.client_file import ClientFile, parse_client_file, project_of
from hostler_mcp.definition import Finding, ServerConfig, Severity
from hostler_mcp.redaction import Redactor
from hostler_node.models.model import Model, ToolSpec
from hostler_node.readers.server_setup import for_sandbox, node_secrets, node_variables
from hostler_node.system.digest import digest

# A toolset is known by its name alone. So no edit changes an ID, not even while some nodes lack the edit.
_IDENTITY_PARTS = {"toolset": digest(True)}


@dataclass(frozen=True)
class Toolset:
    parsed: ClientFile
    digest: str  # of what it says, whatever its layout and wherever its variables lead


def parse_toolset(data: bytes, file: Path) -> Toolset:
    """Parses a `.mcp.json`. Raises ConfigError if the file as a whole is unusable."""
    try:
        parsed = parse_client_file(data)
    except ValueError as error:
        raise ConfigError([Problem(str(file), "", str(error))]) from None
    servers = parsed.servers
    malformed = [finding for finding in servers.findings if finding.severity is Severity.MALFORMED]
    if malformed and not servers.usable:
        raise ConfigError(Problem(str(file), finding.key, finding.message) for finding in malformed)
    return Toolset(parsed, digest({name: _as_said(server) for name, server in servers.usable.items()}))


def _as_said(server: ServerConfig) -> dict[str, object]:
    """Stored ledgers hold digests that were made without the keys of personal servers."""
    said = vars(replace(server, unused={}, place=""))
    left_out = ["may_ask_for_oauth", *([] if server.is_personal else ["is_personal", "oauth"])]
    return {key: value for key, value in said.items() if key not in left_out}


def build_toolset(name: str, file: Path, source: Toolset, config: Config) -> Model:
    project = project_of(file.resolve())  # the file may be a link into a workspace
    variables = replace(
        node_variables(config),
        workspace=project or file.parent,
        starts_in_workspace=project not in (None, Path.home()),
        is_clients_file=True,
        input_defaults=source.parsed.input_defaults,
    )
    servers = for_sandbox(variables.fill_all(source.parsed.servers), config)
    if not config.mcp.enabled:
        servers.findings = [Finding("", "", "is not served; set mcp.enabled in the YAML", Severity.WARNING)]
    secrets = [secret for server in servers.usable.values() for secret in server.secrets()]
    return Model(
        name=name,
        file=file,
        tools=ToolSpec(
            config.mcp.enabled,
            "node",
            servers.usable if config.mcp.enabled else {},
            findings=tuple(servers.findings),
            toolset_digest=source.digest,
        ),
        identity_parts=_IDENTITY_PARTS,
        identity=digest(_IDENTITY_PARTS),
        created=int(file.stat().st_mtime),
        redactor=Redactor([*secrets, *node_secrets(config)]),
        env_files=frozenset(variables.files_read),
    )
