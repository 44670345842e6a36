"""`hostler key`: named keys for the people and programs that share a router."""

import json
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from hostler_cli.admin_client import AdminClient
from hostler_cli.options import AsJson, Target, needs_unit, say, with_target
from hostler_common.errors import BadRequest

app = typer.Typer(no_args_is_help=True, help="Add, list, edit, rotate and revoke named keys.")

# Its commands, and the words that people try for them.
LIKELY_VERBS = {
    "add",
    "list",
    "rotate",
    "revoke",
    "create",
    "new",
    "ls",
    "show",
    "edit",
    "remove",
    "rm",
    "delete",
}
Name = Annotated[str, typer.Argument(help="The key's name, such as its owner's.")]
Expires = Annotated[
    str | None, typer.Option(callback=needs_unit, help="How long it lasts from now, such as 90d.")
]
NewLimit = Annotated[str | None, typer.Option(metavar="NUMBER", help="As for `key add`, or none.")]


@app.command()
@with_target
def add(
    target: Target,
    name: Name,
    allow: Annotated[
        list[str] | None,
        typer.Option(help="Of inference, tools, monitor and admin, with commas.", show_default="inference"),
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option(help="Only these models, such as 'qwen*,embed' or '*,!billing'.")
    ] = None,
    tools: Annotated[list[str] | None, typer.Option(help="Only these tools, such as 'read_*'.")] = None,
    expires: Expires = None,
    requests_per_minute: Annotated[int | None, typer.Option(help="The most in any 60 s.")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="Prompt and completion, in a UTC day.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="The most requests at once.")] = None,
    priority: Annotated[str, typer.Option(help="low, normal or high, among waiting requests.")] = "normal",
    as_json: AsJson = False,
) -> None:
    """Make a key, and print it this once."""
    master = target.connect()
    issued = master.post(
        _with_client_url("keys", master),
        name=name,
        allow=allow or ["inference"],
        models=models or None,
        tools=tools or None,
        expires=expires,
        requests_per_minute=requests_per_minute,
        tokens_per_day=tokens_per_day,
        concurrency=concurrency,
        priority=priority,
    )
    if as_json:
        _print_json(issued)
    else:
        from hostler_cli.key_views import show_issued

        show_issued(issued, master)


@app.command()
@with_target
def edit(
    target: Target,
    name: Name,
    allow: Annotated[list[str] | None, typer.Option(help="All its rights from now on, with commas.")] = None,
    models: Annotated[list[str] | None, typer.Option(help="Such as '*,!billing', or '*' for all.")] = None,
    tools: Annotated[list[str] | None, typer.Option(help="Such as 'read_*', or '*' for all.")] = None,
    expires: Annotated[
        str | None, typer.Option(callback=needs_unit, help="How long it lasts from now, or never.")
    ] = None,
    requests_per_minute: NewLimit = None,
    tokens_per_day: NewLimit = None,
    concurrency: NewLimit = None,
    priority: Annotated[str | None, typer.Option(help="low, normal or high.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's rights, patterns, limits or expiry. Its secret stays, and so does what you leave out."""
    patterns = {"models": models, "tools": tools}
    values = {
        "expires": expires,
        "requests_per_minute": requests_per_minute,
        "tokens_per_day": tokens_per_day,
        "concurrency": concurrency,
    }
    changes: dict[str, object] = {"allow": allow} if allow else {}
    changes |= {} if priority is None else {"priority": priority}
    changes |= {field: None if given == ["*"] else given for field, given in patterns.items() if given}
    changes |= {
        field: None if given.strip().lower() in ("never", "none") else given
        for field, given in values.items()
        if given is not None
    }
    if not changes:
        raise BadRequest("nothing to change; `hostler key edit --help` shows what can be")
    edited = target.connect().request("PATCH", f"/router/v1/{_path(name)}", json=changes)
    if as_json:
        _print_json(edited)
    else:
        from hostler_cli.key_views import show_keys

        show_keys([edited])
        for note in edited["notes"]:
            say(f"note: {note}")


@app.command("list")
@with_target
def list_keys(target: Target, as_json: AsJson = False) -> None:
    """Show every key, with its rights, limits and last use. It shows no secret."""
    from hostler_cli.key_views import show_keys

    rows = target.connect().get("keys")["data"]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        show_keys(rows)


@app.command()
@with_target
def rotate(
    target: Target,
    name: Name,
    overlap: Annotated[
        str, typer.Option(callback=needs_unit, help="How long the old secret still works; 0 after a leak.")
    ] = "1d",
    expires: Expires = None,
    as_json: AsJson = False,
) -> None:
    """Give a key a new secret. Its rights, limits and usage stay."""
    master = target.connect()
    issued = master.post(_with_client_url(f"{_path(name)}/rotate", master), overlap=overlap, expires=expires)
    if as_json:
        _print_json(issued)
    else:
        from hostler_cli.key_views import show_issued
        from hostler_cli.views import when

        show_issued(issued, master)
        until = issued["overlap_ends_at"]
        print(f"\nThe old key works until {when(until)}." if until else "\nThe old key no longer works.")


@app.command()
@with_target
def revoke(target: Target, name: Name) -> None:
    """End a key, on every master within 5 s. Its running requests end too."""
    say(f"revoked {target.connect().request('DELETE', f'/router/v1/{_path(name)}')['name']}")


def _path(name: str) -> str:
    if "/" in name or not name.strip("."):  # these would lead to another route
        raise BadRequest("there is no key of that name; `hostler key list` shows the names")
    return f"keys/{quote(name, errors='replace')}"


def _print_json(issued: dict[str, Any]) -> None:
    print(json.dumps(issued, indent=2))
    for note in issued["notes"]:
        say(f"note: {note}", err=True)


def _with_client_url(route: str, master: "AdminClient") -> str:
    from hostler_cli.key_views import client_url

    return f"{route}?{urlencode({'url': client_url(master)})}"
