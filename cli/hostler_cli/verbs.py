"""A command for each admin route. The key comes from HOSTLER_ADMIN_TOKEN or the config file."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from hostler_cli.options import AsJson, Target, say, with_target
from hostler_common.errors import RequestError

if TYPE_CHECKING:
    from hostler_cli.admin_client import AdminClient

app = typer.Typer()

Model = Annotated[str, typer.Argument(help="A public model ID.")]
OnNode = Annotated[str | None, typer.Option("--node", help="Only on the node with this ID.")]


@app.command()
@with_target
def status(
    target: Target,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
) -> None:
    """Show nodes, GPUs, models, queues and errors."""
    from hostler_cli import views

    views.show_status(target.connect(), as_json=as_json, watch=watch)


@app.command()
@with_target
def tools(
    target: Target,
    model: Model,
    question: Annotated[str | None, typer.Argument(help="Show only the tools that fit this.")] = None,
    as_json: AsJson = False,
) -> None:
    """List a model's tools, or those that fit a question."""
    from hostler_cli import views

    master = target.connect()
    catalog = chosen = master.mcp(model, "tools/list")["tools"]
    if question is not None:
        chosen = master.post("tools/select", model=model, query=question, order="rank")["tools"]
    if as_json:
        print(json.dumps(chosen, indent=2))
    else:
        views.show_tools(chosen, catalog)
    views.warn_of_tool_errors(master, model)


@app.command()
@with_target
def load(
    target: Target,
    model: Model,
    node: OnNode = None,
    everywhere: Annotated[bool, typer.Option("--all", help="On every node that has it.")] = False,
) -> None:
    """Load a model or start a toolset's servers, and wait until it is ready."""
    from hostler_cli import views

    master = target.connect()
    if everywhere and node:
        raise typer.BadParameter("give --all or --node, and not both")
    if everywhere:
        views.with_load_progress(master, model, lambda: _load_every_replica(master, model))
        return
    done = views.with_load_progress(master, model, lambda: master.post("load", model=model, node_id=node))
    say(f"{model} is ready on {done['node_id']}")
    views.warn_of_tool_errors(master, model)


def _load_every_replica(master: "AdminClient", model: str) -> None:
    from hostler_cli import views
    from hostler_common.tasks import start_daemon_thread

    rows = views.replicas_of(master, model)
    # With none that is up, the master's own choice gives the reason.
    nodes = [row["node_id"] for row in rows if row["available"]] or [None]
    failures = []
    for node, outcome in [
        (n, start_daemon_thread(partial(master.post, "load", model=model, node_id=n))) for n in nodes
    ]:
        try:
            say(f"{model} is ready on {outcome.result()['node_id']}")
        except RequestError as error:
            failures.append(f"{node}: {error}" if node else str(error))
    for row in rows:
        if row["node_id"] and not row["available"]:
            state = row["state"] if row["state"] in ("downloading", "down", "broken") else "out of service"
            say(f"warning: {model} is not loaded on {row['node_id']}, where it is {state}", err=True)
    if failures:
        raise RequestError("\n".join(failures))


@app.command()
@with_target
def unload(
    target: Target,
    model: Annotated[str | None, typer.Argument(help="Left out, every model of the node.")] = None,
    node: OnNode = None,
) -> None:
    """Unload a model once its running requests end."""
    from hostler_cli import views

    master = target.connect()
    master.post("unload", model=model, node_id=node)
    say(f"unloaded {model or 'every model'}")
    for row in views.replicas_of(master, model) if model else master.get("models")["data"]:
        if row["kept"] and node in (None, row["node_id"]):
            say(f"{row['public_id']} loads again on {row['node_id']}; to stop that, declare fewer replicas")


@app.command()
@with_target
def disable(target: Target, model: Model) -> None:
    """Make a model answer 404 until it is enabled."""
    target.connect().post("disable", model=model)
    say(f"disabled {model}")


@app.command()
@with_target
def enable(target: Target, model: Model) -> None:
    """Serve a disabled model again."""
    target.connect().post("enable", model=model)
    say(f"enabled {model}")


@app.command()
@with_target
def forget(target: Target, model: Model) -> None:
    """Free the ID of a model that is gone, for the model that waits for it."""
    successor = target.connect().post("forget", model=model).get("handed_to")
    say(f"{model} now names the model that was {successor}" if successor else f"forgot {model}")


@app.command()
@with_target
def move_tools(target: Target, model: Model, node: str) -> None:
    """Send a model's tool calls to this node from now on, even if its copy differs. No data moves."""
    target.connect().post("move-tools", model=model, node_id=node)
    say(f"the tool home of {model} is now {node}")


@app.command()
@with_target
def drain(
    target: Target,
    node: str,
    wait: Annotated[bool, typer.Option("--wait", help="Return once it has no request left.")] = False,
    unload: Annotated[bool, typer.Option("--unload", help="Wait, and then unload its models.")] = False,
) -> None:
    """Give a node no new requests until it is resumed."""
    master = target.connect()
    replicas = master.get("models")["data"]
    for home in (row["public_id"] for row in replicas if row["node_id"] == node and row["tool_home"]):
        others = (row for row in replicas if row["public_id"] == home and row["node_id"] != node)
        can_move = any(row["available"] and row["mcp_enabled"] for row in others)
        fate = (
            "move to a node with the same copy, if there is one"
            if can_move
            else "have no other node, and will fail"
        )
        say(f"{node} is the tool home of {home}: its calls {fate}; its servers' state will be left behind")
    master.post("drain", node_id=node)
    if not (wait or unload):
        say(f"{node} takes nothing new; `hostler status` shows what it still runs")
        return
    say(f"{node} takes nothing new; waiting for its requests to end")
    master.post("drain", node_id=node, wait=True)
    is_down = any(row["node_id"] == node and row["state"] == "down" for row in master.get("nodes")["data"])
    if unload and not is_down:
        master.post("unload", node_id=node)
    say(
        f"{node} is down"
        if is_down
        else f"{node} is idle" + (", and its models are unloaded" if unload else "")
    )


@app.command()
@with_target
def reload(target: Target, node: OnNode = None) -> None:
    """Read the YAML, key files and certificates again, on the master and its nodes.

    With a node's own config, it reloads that node, joined or not.
    """
    from hostler_cli import reload_command

    reload_command.run(target, node)


@app.command()
@with_target
def resume(target: Target, node: str) -> None:
    """Give a drained node requests again."""
    target.connect().post("resume", node_id=node)
    say(f"resumed {node}")


@app.command()
@with_target
def logs(target: Target, model: Model, node: OnNode = None) -> None:
    """Show the recent output of a model's backend and tool servers, without secrets."""
    for log in target.connect().get("logs", model=model, node_id=node)["data"]:
        for line in log["lines"]:
            say(f"{log['node_id']}: {line}")


@app.command()
@with_target
def shutdown(target: Target) -> None:
    """Stop the master once its running requests end."""
    target.connect().post("shutdown")
    say("the master is stopping")
