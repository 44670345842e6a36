"""The commands and their options. Each imports its work when run, so a node never loads the master."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostler_cli import example_commands, key_commands, model_commands, person_commands, reports, verbs
from hostler_cli.options import DEFAULT_CONFIG
from hostler_common import __version__
from hostler_common.errors import BadRequest, HostlerError
from hostler_common.logs import escape_controls

if TYPE_CHECKING:
    from hostler_common.config.file import Findings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Option("--config", envvar="HOSTLER_CONFIG", help="The router's YAML.")]
Profile = Annotated[str | None, typer.Option("--security-profile", help="secure or trusted_lan.")]


def main() -> None:
    # gRPC reads these when it is imported. Its fork handlers would run for every child that we start.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Imports make few cycles, and searching them for garbage, then and at exit, is a third of a command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        app(prog_name="hostler")
    except (HostlerError, OSError) as error:
        for line in str(error).splitlines():
            _say(f"error: {line}")
        sys.exit(1)


def _say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)


def _load(file: Path, profile: str | None = None) -> "Findings":
    from hostler_common.config.file import read_config

    findings = read_config(file, profile=profile)
    for warning in findings.warnings:
        _say(f"warning: {warning}")
    return findings


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """A fleet of GPU hosts behind one URL."""


@app.command()
def serve(config: ConfigFile = DEFAULT_CONFIG, security_profile: Profile = None) -> None:
    """Run a standalone router, a master or a node.

    On SIGTERM or Ctrl-C it finishes running requests, then exits. A second signal exits at once.
    On SIGHUP it reads its config again.
    """
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    from hostler_cli.serve import run
    from hostler_common.config.reloading import LiveConfig

    findings = _load(config, security_profile)
    run(LiveConfig(findings.require_config(), findings.certificates, security_profile))


@app.command()
def init(
    models: Annotated[
        Path | None,
        typer.Argument(exists=True, file_okay=False, help="A folder of GGUF files, or an Ollama store."),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    master: Annotated[
        bool, typer.Option("--master", help="For a cluster. Prints the line that joins it.")
    ] = False,
    plain_http: Annotated[
        bool, typer.Option("--plain-http", help="With --master: no HTTPS, as behind a proxy or in a VPN.")
    ] = False,
) -> None:
    """Write a config with fresh keys, and a .kcpps for each GGUF. Overwrites nothing."""
    from hostler_cli.invitation import invitation
    from hostler_cli.starter import write_config
    from hostler_cli.starter_models import write_models
    from hostler_cli.starter_ollama import read_store
    from hostler_common.config import router_files

    if plain_http and not master:
        raise BadRequest("--plain-http goes with --master; without that, the router listens on loopback")
    ollama = read_store(models)
    print(write_config(config, is_master=master, plain_http=plain_http, aliases=ollama.aliases))
    settings = _load(config).require_config()
    router_files.record(settings)
    if master and settings.cluster.role != "master":
        remedy = "set cluster.role to master, server.bind to 0.0.0.0:8080 and server.tls, and run this again"
        raise BadRequest(f"{config} is not a master's config; {remedy}")
    if plain_http and settings.server.tls:
        raise BadRequest(f"{config} exists, and serves HTTPS; for plain HTTP, remove server.tls from it")
    if settings.ca_file and not settings.ca_file.exists():
        from hostler_common.config.private_ca import open_authority

        print(f"wrote {settings.ca_file}, an authority for {', '.join(open_authority(settings).names)}")
    for line in write_models(settings, models, ollama) if settings.hosts_models or models else ():
        print(escape_controls(line))
    if not master:
        print(f"Next: hostler check --config {config}, then hostler serve --config {config}")
        return
    print(f"Next: {_serve_command(config)}", *invitation(settings), sep="\n")
    if settings.models.from_master != "none":
        print("This host runs declared models too. To keep them off it, set models.from_master to none.")


@app.command()
def join(
    master: Annotated[str, typer.Argument(help="The master's host, or host:port if that is not 8081.")],
    token: Annotated[
        str | None, typer.Option(help="The cluster token. Left out, HOSTLER_CLUSTER_TOKEN or its _FILE.")
    ] = None,
    node_id: Annotated[str | None, typer.Option(help="Left out, this host's name.")] = None,
    labels: Annotated[list[str] | None, typer.Option("--label", help="Such as gpu=h100. Repeatable.")] = None,
    ca_file: Annotated[
        Path | None, typer.Option(help="Verify the master by this CA, and not by the token.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Check a master's address and token, and write this host's config as a node of it."""
    from hostler_cli import joining
    from hostler_common.config.credentials import secret_from_environment

    if not (token := token or secret_from_environment("CLUSTER_TOKEN", os.environ)):
        raise BadRequest("give --token; `hostler init --master` prints the whole line on the master")
    for line in joining.join(config, master, token, node_id=node_id, labels=labels or [], ca_file=ca_file):
        print(escape_controls(line))
    print(f"Next: {_serve_command(config)}")


def _serve_command(config: Path) -> str:
    return "hostler serve" + ("" if config == DEFAULT_CONFIG else f" --config {shlex.quote(str(config))}")


@app.command()
def check(config: ConfigFile = DEFAULT_CONFIG, security_profile: Profile = None) -> None:
    """Report every problem in the YAML, the models and the programs, and each model's need. Loads nothing."""
    from hostler_cli.views import print_table
    from hostler_common.config.file import read_config
    from hostler_common.errors import ConfigError
    from hostler_node.check import CheckReport, check_models

    findings = read_config(config, profile=security_profile)
    report = (
        check_models(findings.config) if findings.config and findings.config.hosts_models else CheckReport()
    )
    if findings.config and findings.config.ca_file and findings.config.ca_file.exists():
        from hostler_common.config.private_ca import open_authority

        try:
            open_authority(findings.config)
        except ConfigError as error:
            report.problems += error.problems
    for columns, rows in (
        ("GPU NAME MEMORY IN-USE", report.devices),
        ("MODEL NEEDS FROM FITS-ON", report.needs),
    ):
        if rows:
            print_table(columns, rows)
            print()
    for warning in findings.warnings + report.warnings:
        _say(f"warning: {warning}")
    if problems := findings.problems + report.problems:
        raise ConfigError(problems)
    verdict = "can be served, but some settings do nothing" if report.has_unused_settings else "is fine"
    print(f"{config} {verdict}. Models: {', '.join(report.models) or 'none'}")


@app.command()
def demo(
    once: Annotated[bool, typer.Option("--once", help="Exit after the tour.")] = False,
    model: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A GGUF file, to serve chat too.")
    ] = None,
    llama_server: Annotated[
        str, typer.Option(envvar="HOSTLER_LLAMA_SERVER", help="The program that runs --model.")
    ] = "llama-server",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For HTTP. Left out, 8080 or else any free one.")
    ] = None,
) -> None:
    """Start a master and two nodes with MCP tools. Needs no GPU and no model."""
    from hostler_cli.demo import run

    run(once=once, weights=model, llama_server=llama_server, port=port)


@app.command()
def health(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Exit with 0 if this config's master is ready, or its node has joined one."""
    from hostler_cli.probe import require_healthy
    from hostler_common.config.file import read_config

    require_healthy(read_config(config).require_config())


@app.command()
def keys(files: list[str]) -> None:
    """Write a fresh random key into each of these files that does not exist yet."""
    from hostler_cli import starter

    if (word := files[0]).lower() in key_commands.LIKELY_VERBS:
        raise BadRequest(
            "`hostler keys` writes key files, and has done nothing; for named keys, "
            f"see `hostler key --help`, and for a file named {word}, write ./{word}"
        )
    for file in files:
        print(starter.write_key(Path(file)))


app.add_typer(verbs.app)
app.add_typer(reports.app)
app.add_typer(example_commands.app)
app.add_typer(key_commands.app, name="key")
app.add_typer(person_commands.app, name="person")
app.add_typer(model_commands.app, name="model")
