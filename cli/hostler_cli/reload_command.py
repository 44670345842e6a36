"""`hostler reload`: asks a master or the node on this host, and says what came of it."""

from typing import Any

from hostler_cli import reload_mailbox
from hostler_cli.options import Target, say
from hostler_common.config.file import Findings, read_config
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, RequestError, Unauthorized, Unavailable

Outcome = dict[str, Any]


def run(target: Target, node_id: str | None) -> None:
    findings = read_config(file) if (file := target.config_file) and not target.url else Findings("")
    try:
        outcomes = _reload(target, findings.config, node_id)
    except (ConfigError, Unauthorized, Unavailable) as error:
        if findings.problems:  # they are why the URL or the key was wrong
            raise RequestError("\n".join([*map(str, findings.problems), "nothing was changed"])) from error
        if isinstance(error, Unauthorized):
            raise RequestError(
                f"{error}\nIf you have just replaced that key, send the master SIGHUP."
            ) from error
        raise
    for outcome in outcomes:
        _show(outcome)
    if failed := [outcome["node_id"] for outcome in outcomes if outcome.get("error")]:
        raise RequestError(f"not reloaded: {', '.join(failed)}")


def _reload(target: Target, config: Config | None, node_id: str | None) -> list[Outcome]:
    if config is None or config.cluster.role != "node":
        reply = target.connect().post("reload", node_id=node_id)
        return list(reply["nodes"]) if node_id else [reply, *reply["nodes"]]
    if node_id not in (None, config.cluster.node_id):
        raise RequestError(f"{config.file} is another node's config; give the master's, or --url")
    return [{**reload_mailbox.ask(config), "node_id": config.cluster.node_id}]


def _show(outcome: Outcome) -> None:
    name = f"node {outcome['node_id']}" if "node_id" in outcome else "master"
    if outcome.get("error"):
        for line in outcome["error"].splitlines():
            say(f"{name}: nothing was changed: {line}")
    else:
        say(f"{name}: reloaded; changed: {', '.join(outcome['changed']) or 'nothing'}")
        if outcome["needs_restart"]:
            say(f"{name}: these need a restart: {', '.join(outcome['needs_restart'])}")
