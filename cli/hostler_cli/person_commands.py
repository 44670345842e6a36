"""`hostler person`: the people who have signed on."""

import json
from typing import Annotated
from urllib.parse import quote

import typer

from hostler_cli.options import AsJson, Target, say, with_target
from hostler_common.errors import BadRequest

app = typer.Typer(no_args_is_help=True, help="List and remove the people who have signed on.")

Name = Annotated[str, typer.Argument(help="As `hostler person list` shows it.")]


@app.command("list")
@with_target
def list_people(target: Target, as_json: AsJson = False) -> None:
    """Show everyone who has signed on, with their groups, and when the provider last vouched for them."""
    from hostler_cli.views import print_table, when

    people = target.connect().get("people")["data"]
    if as_json:
        print(json.dumps(people, indent=2))
    elif not people:
        say("nobody has signed on yet")
    else:
        rows = [
            [
                *(person[field] for field in ("name", "state", "email", "groups")),
                *(when(person[field]) or "never" for field in ("confirmed_at", "last_used_at")),
            ]
            for person in people
        ]
        print_table("NAME STATE EMAIL GROUPS CONFIRMED LAST_USED", rows)


@app.command()
@with_target
def remove(target: Target, name: Name) -> None:
    """End a person's sessions, keys, MCP clients and processes, delete their secrets, and keep them out."""
    say(f"removed {target.connect().request('DELETE', _path(name))['name']}")


@app.command()
@with_target
def readmit(target: Target, name: Name) -> None:
    """Let someone who was removed sign in again. They start with nothing."""
    say(f"{target.connect().request('POST', f'{_path(name)}/readmit')['name']} may sign in again")


def _path(name: str) -> str:
    if "/" in name or not name.strip("."):  # These would lead to another route.
        raise BadRequest("there is no person of that name; `hostler person list` shows the names")
    return f"/router/v1/people/{quote(name, errors='replace')}"
