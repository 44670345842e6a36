"""`hostler model`: declares a model once, for every node that takes it."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hostler_cli.options import AsJson, Target, say, with_target
from hostler_common.errors import BadRequest

if TYPE_CHECKING:
    from hostler_common.spec.document import Document

app = typer.Typer(no_args_is_help=True, help="Declare models on the master, for nodes to fetch and serve.")


@app.command()
@with_target
def apply(
    target: Target,
    source: Annotated[str, typer.Argument(help="A NAME.model.yaml, hf:ORG/REPO:QUANT, or a hub URL.")],
    name: Annotated[str | None, typer.Option(help="Left out, the file's or the repository's.")] = None,
    replicas: Annotated[int | None, typer.Option(help="How many to keep loaded.")] = None,
    engine: Annotated[str | None, typer.Option(help="llama.cpp, koboldcpp, vllm or sglang.")] = None,
    context: Annotated[int | None, typer.Option(help="In tokens.")] = None,
    nodes: Annotated[
        list[str] | None,
        typer.Option("--node", help="Only on this node ID, or label as gpu=h100. Repeatable."),
    ] = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Take the hub's newest revision.")] = False,
    wait: Annotated[bool, typer.Option(help="Follow the nodes until the model answers.")] = True,
) -> None:
    """Declare a model, or roll out a change to one. Options win over the file."""
    from hostler_cli import model_views
    from hostler_common.spec.document import document_of

    default_name, document = _read(source)
    options = {"replicas": replicas, "engine": engine, "context": context, "nodes": nodes}
    given = document_of(document.given | {k: v for k, v in options.items() if v is not None}, "").given
    path, master = _path(default_name if name is None else name), target.connect()
    row = master.request("PUT", path, json=given, params={"refresh": True} if refresh else {})
    model_views.show_summary(row)
    if wait:
        model_views.follow(master, row)


@app.command("list")
@with_target
def list_declarations(target: Target, as_json: AsJson = False) -> None:
    """Show each declaration, and how far each node has come with it."""
    from hostler_cli import model_views

    rows = target.connect().get("declarations")["data"]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        model_views.show_declarations(rows)


@app.command()
@with_target
def remove(target: Target, name: Annotated[str, typer.Argument(help="The declaration's name.")]) -> None:
    """Take a declared model off its nodes. Its files stay until their space is needed."""
    target.connect().request("DELETE", _path(name))
    say(f"removed {name}")


def _path(name: str) -> str:
    from hostler_common.spec.versions import NAME, NAME_RULE

    if not NAME.fullmatch(name):
        raise BadRequest(f"{name[:200]!r} cannot be declared: {NAME_RULE}")
    return f"/router/v1/declarations/{name}"


def _read(source: str) -> tuple[str, "Document"]:
    """Reads a model's document, and returns the name that it suggests with it."""
    from hostler_common.config.yaml_file import MAX_FILE_BYTES
    from hostler_common.spec.document import document_of, read_document
    from hostler_common.spec.hub_names import as_hub_name, names_hub

    is_file = Path(source).suffix.lower() in (".yaml", ".yml", ".json") or os.path.exists(source)
    if names_hub(name := as_hub_name(source, may_be_path=is_file)):
        values: dict[str, Any] = {"weights": name.strip()}
        reference = (document := document_of(values, "")).reference
        assert reference is not None
        return re.sub(r"[-_.]gguf$", "", reference.repository.rpartition("/")[2].lower()), document
    file, forms = Path(source), "give a NAME.model.yaml, or hf:ORG/REPO:QUANT"
    if file.suffix.lower() in (".gguf", ".kcpps", ".kcppt"):
        raise BadRequest(f"{source} is not a model's document; {forms}")
    try:
        with file.open("rb") as handle:
            data = handle.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadRequest(f"cannot read {source} ({error.strerror}); {forms}") from None
    return re.sub(r"(?i)(\.model)?\.(ya?ml|json)$", "", file.name), read_document(data, source)
