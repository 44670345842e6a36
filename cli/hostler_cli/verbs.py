"""A command for each admin route. The key comes from HOSTLER_ADMIN_TOKEN or the config file."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostler_common.logs import escape_controls

if TYPE_CHECKING:
    from hostler_cli.admin_client import AdminClient

app = typer.Typer()

DEFAULT_CONFIG = Path("config.yaml")

Url = Annotated[str | None, typer.Option(envvar="HOSTLER_URL", help="The master's URL.")]
File = Annotated[
    Path | None, typer.Option(envvar="HOSTLER_CONFIG", help="A router's YAML, for its URL and admin key.")
]
Model = Annotated[str, typer.Argument(help="A public model ID.")]
OnNode = Annotated[str | None, typer.Option("--node", help="Only on the node with this ID.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _connect(url: str | None, config: Path | None) -> "AdminClient":
    from hostler_cli.admin_client import AdminClient

    # Not with a URL: this file's key belongs to this file's master.
    if config is None and url is None and DEFAULT_CONFIG.is_file():
        config = DEFAULT_CONFIG
    return AdminClient.find(url, config)


def _say(text: str) -> None:
    print(escape_controls(text))


@app.command()
def status(
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    url: Url = None,
    config: File = None,
) -> None:
    """Show nodes, GPUs, models, queues and errors."""
    from hostler_cli import views

    views.show_status(_connect(url, config), as_json=as_json, watch=watch)


@app.command()
def tools(
    model: Model,
    question: Annotated[str | None, typer.Argument(help="Show only the tools that fit this.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    config: File = None,
) -> None:
    """List a model's tools, or those that fit a question."""
    from hostler_cli import views

    master = _connect(url, config)
    catalog = chosen = master.mcp(model, "tools/list")["tools"]
    if question is not None:
        chosen = master.post("tools/select", model=model, query=question, order="rank")["tools"]
    if as_json:
        print(json.dumps(chosen, indent=2))
    else:
        views.show_tools(chosen, catalog)


@app.command()
def load(model: Model, node: OnNode = None, url: Url = None, config: File = None) -> None:
    """Load a model, and wait until it is ready."""
    from hostler_cli import views

    master = _connect(url, config)
    done = views.with_load_progress(master, model, lambda: master.post("load", model=model, node_id=node))
    _say(f"{model} is ready on {done['node_id']}")


@app.command()
def unload(
    model: Annotated[str | None, typer.Argument(help="Left out, every model of the node.")] = None,
    node: OnNode = None,
    url: Url = None,
    config: File = None,
) -> None:
    """Unload a model once its running requests end."""
    _connect(url, config).post("unload", model=model, node_id=node)
    _say(f"unloaded {model or 'every model'}")


@app.command()
def disable(model: Model, url: Url = None, config: File = None) -> None:
    """Make a model answer 404 until it is enabled."""
    _connect(url, config).post("disable", model=model)
    _say(f"disabled {model}")


@app.command()
def enable(model: Model, url: Url = None, config: File = None) -> None:
    """Serve a disabled model again."""
    _connect(url, config).post("enable", model=model)
    _say(f"enabled {model}")


@app.command()
def forget(model: Model, url: Url = None, config: File = None) -> None:
    """Free the ID of a model that is gone, for the model that waits for it."""
    heir = _connect(url, config).post("forget", model=model).get("handed_to")
    _say(f"{model} now names the model that was {heir}" if heir else f"forgot {model}")


@app.command()
def drain(node: str, url: Url = None, config: File = None) -> None:
    """Give a node no new requests until it is resumed."""
    _connect(url, config).post("drain", node_id=node)
    _say(f"{node} takes nothing new; `hostler status` shows what it still runs")


@app.command()
def resume(node: str, url: Url = None, config: File = None) -> None:
    """Give a drained node requests again."""
    _connect(url, config).post("resume", node_id=node)
    _say(f"resumed {node}")


@app.command()
def logs(model: Model, node: OnNode = None, url: Url = None, config: File = None) -> None:
    """Show the recent output of a model's backend and tool servers, without secrets."""
    for log in _connect(url, config).get("logs", model=model, node_id=node)["data"]:
        for line in log["lines"]:
            _say(f"{log['node_id']}: {line}")


@app.command()
def shutdown(url: Url = None, config: File = None) -> None:
    """Stop the master once its running requests end."""
    _connect(url, config).post("shutdown")
    _say("the master is stopping")
