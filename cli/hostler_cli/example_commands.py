"""`hostler examples`: the example requests that tools are ranked by."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer

from hostler_cli.options import AsJson, Target, say, with_target
from hostler_common.errors import BadRequest

app = typer.Typer()


@app.command()
@with_target
def examples(
    target: Target,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A toolset or a model.")] = None,
    tool: Annotated[str | None, typer.Argument(metavar="[TOOL]", help="Only this tool.")] = None,
    questions: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="TEXT", help="Replace TOOL's examples; once for each, or '' for none."),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Delete them and their corrections, and have them written anew.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show, correct or reset the example requests that a model has written for each tool."""
    if questions and (reset or not tool):
        raise BadRequest("--set takes a NAME and a TOOL, and no --reset")
    if reset if name is None else "/" in name or not name.strip("."):  # These would lead to another route.
        raise BadRequest("name a toolset or a model; `hostler examples` lists them")
    master = target.connect()
    if name is None:
        listing = master.get("examples")
        return print(json.dumps(listing["data"], indent=2)) if as_json else _show_counts(listing)
    path, only = (
        f"/router/v1/examples/{quote(name, errors='replace')}",
        {} if tool is None else {"tool": tool},
    )
    if questions:
        master.request("PUT", path, json={"tool": tool, "questions": questions})
    elif reset:
        master.request("DELETE", path, params=only)
        if not as_json:
            return say(f"the examples of {tool or name} will be written anew")
    rows = master.request("GET", path, params=only)["data"]
    return print(json.dumps(rows, indent=2)) if as_json else _show_tools(rows)


def _show_counts(listing: dict[str, Any]) -> None:
    from hostler_cli.views import print_table

    if not listing["model"]:
        say("ranking.examples_model is not set, so no examples are written or used")
    elif not listing["data"]:
        say("no tools are known yet; a client's first listing, or `hostler load NAME`, starts their servers")
    if listing["data"]:
        fields = ("name", "tools", "written", "corrected", "failed", "waiting")
        print_table(" ".join(fields).upper(), [[row[field] for field in fields] for row in listing["data"]])


def _show_tools(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        details = {"written": f" by {row['model']}", "failed": f": {row['error']}"}
        say(f"{row['tool']} ({row['state']}{details.get(row['state'], '')})")
        for question in row["questions"]:
            say(f"  {question}")
