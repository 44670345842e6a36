"""The options that the commands which talk to a master share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hostler_common.logs import escape_controls

if TYPE_CHECKING:
    from hostler_cli.admin_client import AdminClient

DEFAULT_CONFIG = Path("config.yaml")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Target:
    """Where the master is, and how to be sure of it."""

    url: Annotated[str | None, typer.Option(envvar="HOSTLER_URL", help="The master's URL.")] = None
    config: Annotated[
        Path | None, typer.Option(envvar="HOSTLER_CONFIG", help="A router's YAML, for its URL and admin key.")
    ] = None
    ca_file: Annotated[
        Path | None, typer.Option(envvar="HOSTLER_CA_FILE", help="Trust this CA, and no other, for HTTPS.")
    ] = None

    @property
    def config_file(self) -> Path | None:
        # Not the default with a URL: that file's key belongs to that file's master.
        is_implied = self.config is None and self.url is None and DEFAULT_CONFIG.is_file()
        return DEFAULT_CONFIG if is_implied else self.config

    def connect(self) -> "AdminClient":
        from hostler_cli.admin_client import AdminClient

        return AdminClient.find(self.url, self.config_file, self.ca_file)


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Shows a command's first parameter, a Target, as an option for each of its fields."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(Target).parameters

    @wraps(command)
    def run(**values: Any) -> None:
        command(Target(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def needs_unit(duration: str | None) -> str | None:
    """Refuses a duration without a unit, which the route would read as seconds where days were meant."""
    if duration and re.fullmatch(r"[0-9.]*[1-9][0-9.]*", duration.strip()):
        raise typer.BadParameter(f"give a unit, as in {duration.strip()}d or {duration.strip()}h")
    return duration


def say(text: str, *, err: bool = False) -> None:
    typer.echo(escape_controls(text), err=err)
