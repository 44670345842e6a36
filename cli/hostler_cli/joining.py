"""`hostler join`: asks a master whether it would admit this host, and writes a node's config."""

import asyncio
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from hostler_cli.starter import write_node_config
from hostler_common.config import router_files
from hostler_common.config.certificates import read_certificates
from hostler_common.config.file import read_config, rule_problems
from hostler_common.config.paths import ON_WINDOWS
from hostler_common.config.reloading import LiveConfig
from hostler_common.config.settings import Config
from hostler_common.config.validation import problems_from
from hostler_common.config.values import ROUTE_PORT, Address
from hostler_common.errors import (
    AddressRefused,
    BadRequest,
    ConfigError,
    LinkDown,
    Problem,
    Unavailable,
    WrongToken,
)
from hostler_common.rpc.route_pb2 import MasterMessage

_FLAGS = {
    "cluster.master": "the address",
    "cluster.token": "--token",
    "cluster.node_id": "--node-id",
    "cluster.labels": "--label",
    "cluster.tls": "--ca-file",
}


def join(
    file: Path, master: str, token: str, *, node_id: str | None, labels: list[str], ca_file: Path | None
) -> Iterator[str]:
    """Writes nothing unless the master would admit this node. Yields lines for the user."""
    cluster: dict[str, Any] = {"role": "node", "master": _route_address(master), "token": token.strip()}
    cluster |= {"node_id": node_id} if node_id else {}
    cluster |= {"labels": ",".join(labels)} if labels else {}
    cluster |= {"tls": {"ca_file": str(ca_file.absolute())}} if ca_file else {}
    config = _checked(file, cluster)
    if file.exists():
        existing = read_config(file).config
        if not (
            existing and existing.masters == config.masters and existing.cluster.token == config.cluster.token
        ):
            raise BadRequest(f"{file} exists, and is not overwritten; move it away, or give another --config")
        yield f"kept {file}, which is for this master already"
        return
    answer = asyncio.run(_ask(config))
    if "belongs to a live node" in answer.refusal and not node_id:  # as with hosts made from one image
        cluster["node_id"] = f"{config.cluster.node_id[:100]}-{secrets.token_hex(2)}"
        answer = asyncio.run(_ask(config := _checked(file, cluster)))
    if not answer.HasField("welcome"):
        raise Unavailable(
            f"the master refuses this node: {answer.refusal.replace('cluster.node_id', '--node-id')}"
        )
    yield f"the master at {config.masters[0]} accepts this host, as node {config.cluster.node_id}"
    cluster |= {"master": [*map(str, config.masters)]} | ({"labels": config.cluster.labels} if labels else {})
    yield from write_node_config(file, cluster)
    if written := read_config(file).config:
        router_files.record(written)


def _route_address(typed: str) -> str:
    """Returns the master's address for nodes. The port of a URL is ignored, as it is the one for clients."""
    try:
        host = urlsplit(typed.strip()).hostname if "://" in typed else None
    except ValueError:
        host = None
    return str(Address(host, ROUTE_PORT)) if host else typed


def _checked(file: Path, cluster: dict[str, Any]) -> Config:
    context = {"base": file.absolute().parent, "windows": ON_WINDOWS}
    try:
        config = Config.model_validate({"file": file.absolute(), "cluster": cluster}, context=context)
        problems = [Problem("", key, message) for key, message in rule_problems(config)]
    except ValidationError as error:
        problems = problems_from(error, "")
    if problems:
        raise ConfigError(Problem("", _flag_for(problem.key), problem.message) for problem in problems)
    return config


def _flag_for(key: str) -> str:
    return next((flag for prefix, flag in _FLAGS.items() if key.startswith(prefix)), key)


async def _ask(config: Config) -> MasterMessage:
    """Asks each master to admit this node. Returns the first refusal, or the last welcome."""
    from hostler_node.uplink.masters import ask_to_join

    live = LiveConfig(config, read_certificates(config))
    for address in config.masters:
        try:
            answer = await ask_to_join(address, live)
        except WrongToken:
            remedy = "copy the line that `hostler init --master` prints there"
            raise BadRequest(f"the master at {address} does not accept this token; {remedy}") from None
        except LinkDown as error:
            remedy = "check that `hostler serve` runs there, and that this is its port for nodes (8081 unless"
            remedy += " cluster.bind says otherwise)"
            hint = "" if isinstance(error, AddressRefused) else f"\n{remedy}"
            cause = str(error).replace("cluster.tls.ca_file", "--ca-file")
            raise Unavailable(f"cannot join the master at {address}: {cause}{hint}") from None
        if not answer.HasField("welcome"):
            break
    return answer
