"""`hostler usage`, `hostler requests` and `hostler learning`."""

import json
from typing import Annotated
from urllib.parse import quote

import typer

from hostler_cli.options import AsJson, Target, needs_unit, say, with_target
from hostler_common.errors import BadRequest, NotFound

app = typer.Typer()

OfKey = Annotated[str | None, typer.Option("--key", help="Only the key with this name.")]
OfModel = Annotated[str | None, typer.Option("--model", help="Only this model.")]


@app.command()
@with_target
def usage(
    target: Target,
    by: Annotated[
        list[str] | None,
        typer.Option(help="Of key, group, model, hour and day, with commas.", show_default="key,model"),
    ] = None,
    since: Annotated[str, typer.Option(callback=needs_unit, help="How far back, such as 24h or 30d.")] = "7d",
    key: OfKey = None,
    group: Annotated[str | None, typer.Option(help="Only the people in this group.")] = None,
    model: OfModel = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show requests, tokens and tool calls. A key without `monitor` sees its own."""
    from hostler_cli import report_views

    if as_json and as_csv:
        raise BadRequest("give --json or --csv, and not both")
    groups = list(dict.fromkeys(",".join(by or ["key,model"]).lower().replace(",", " ").split()))
    rows = target.connect().get("usage", by=",".join(groups), since=since, key=key, group=group, model=model)[
        "data"
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        (report_views.write_usage_csv if as_csv else report_views.show_usage)(groups, rows)


@app.command()
@with_target
def requests(
    target: Target,
    request_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A reply's X-Request-Id, to show that one in full.")
    ] = None,
    key: OfKey = None,
    model: OfModel = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    limit: Annotated[int, typer.Option(help="The most to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show this master's latest requests, and where their time went."""
    from hostler_cli import report_views

    filters = {"id": request_id, "key": key, "model": model, "failed": failed, "limit": limit}
    rows = target.connect().get("requests", **filters)["data"]
    if request_id and not rows:
        raise NotFound(
            "this master has no such request: it is still running, went to another master, or is too old; "
            "the log keeps them all"
        )
    if as_json:
        print(json.dumps(rows, indent=2))
    elif request_id:
        report_views.explain_requests(rows)
    else:
        report_views.show_requests(rows)


@app.command()
@with_target
def learning(
    target: Target,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this toolset or model.")] = None,
    by: Annotated[str, typer.Option(help="day or hour.")] = "day",
    since: Annotated[str, typer.Option(callback=needs_unit, help="How far back, such as 24h or 30d.")] = "7d",
    reset: Annotated[bool, typer.Option("--reset", help="Forget all that was learned for NAME.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show whether learning helps: where the tools that were called had ranked, with it and without."""
    from hostler_cli import report_views

    if reset and not name:
        raise BadRequest("name the toolset or model to reset; `hostler learning` lists them")
    master = target.connect()
    if reset and name:
        master.request("DELETE", f"/router/v1/learning/{quote(name, safe='', errors='replace')}")
        if not as_json:
            say(f"forgot what was learned for {name}")
            return
    listing = master.get("learning", name=name, by=by, since=since)
    if as_json:
        print(json.dumps(listing["data"], indent=2))
    else:
        report_views.show_learning(listing["data"], name, is_enabled=listing["enabled"])
