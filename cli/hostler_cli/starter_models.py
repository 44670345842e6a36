"""`hostler init`'s models: a `.kcpps` for each GGUF in a folder or an Ollama store, from its header."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hostler_cli.starter import create_file
from hostler_cli.starter_context import ContextChooser
from hostler_cli.starter_ollama import OllamaModel, OllamaStore
from hostler_common.config.settings import Config
from hostler_common.spec.file_choice import MAX_CHOICES, closeness, quant_of
from hostler_common.spec.gguf import Header, Purpose, read_header
from hostler_common.spec.shards import all_shards, shards, without_shard_number

EMBEDDING_CONTEXT = 8192


def write_models(config: Config, weights_dir: Path | None, ollama: OllamaStore) -> Iterator[str]:
    """Yields a line for each file that is written, kept or left out."""
    config.models.config_dir.mkdir(parents=True, exist_ok=True)
    if weights_dir is None:
        return
    left_out, contexts = list(ollama.left_out), ContextChooser(config)
    for model in ollama.models:
        yield from _write_from_ollama(config, model, contexts)
    headers = dict(_read_headers(_find_ggufs(weights_dir.absolute(), left_out), left_out))
    projectors = [file for file, header in headers.items() if header.purpose is Purpose.PROJECTOR]
    models = {}
    for file, header in headers.items():
        if header.purpose is Purpose.OTHER:
            left_out.append(f"{file}: it is not a text model")
        elif header.purpose is Purpose.DRAFT:
            left_out.append(f"{file}: it is a draft model; name it as draftmodel in the .kcpps of its model")
        elif header.purpose is Purpose.RERANK and config.backend.mode == "kobold":
            left_out.append(f"{file}: it is a reranker, which needs llama-server")
        elif file not in projectors:
            models[file] = header
    fitting = {projector: _models_for(projector, headers[projector], models) for projector in projectors}
    owners = {projector: files for projector, files in fitting.items() if _are_one_model(files, models)}
    for file, name in _names(list(models)).items():
        settings = _settings(file, models[file], contexts)
        if its_own := [str(projector) for projector, files in owners.items() if file in files]:
            settings["mmproj"] = min(its_own, key=partial(closeness, str(file)))
        yield _write(config, name, settings)
    for projector in (projector for projector in projectors if projector not in owners):
        choices = " or ".join(file.name for file in fitting[projector][:MAX_CHOICES])
        remedy = "name it as mmproj in the .kcpps of its model"
        left_out.append(f"{projector}: {remedy}" + (f", which may be {choices}" if choices else ""))
    yield from (f"left out {reason}" for reason in left_out)
    if not (headers or left_out or ollama.models):
        yield f"found no GGUF file and no model of Ollama's in {weights_dir}"


def _write(config: Config, name: str, settings: dict[str, Any]) -> str:
    text = json.dumps(settings | {"router_gpus": "auto", "mcp_enabled": True, "mcp_servers": []}, indent=2)
    return create_file(config.models.config_dir / f"{name}.kcpps", text + "\n")


def _write_from_ollama(config: Config, model: OllamaModel, contexts: ContextChooser) -> Iterator[str]:
    if not model.header.purpose.is_model:
        yield f"left out {model.name}: it is {model.header.purpose.description}"
        return
    own, left = model.settings(on_kobold=config.backend.mode == "kobold")
    if model.header.purpose is not Purpose.COMPLETION:  # Its context is its batch, and it samples nothing.
        own, left = {}, [f"PARAMETER {name}" for name in model.parameters]
    yield _write(config, model.model_id, _settings(model.weights, model.header, contexts) | own)
    if left:
        yield f"  {model.name} goes without its {', '.join(left)}"
    yield from (f"  {model.name}: {warning}" for warning in model.warnings())
    if model.model_id != model.name and model.name not in config.models.aliases:
        yield f'  to keep its name, add "{model.name}": "{model.model_id}" to models.aliases on the master'


def _models_for(projector: Path, header: Header, models: dict[Path, Header]) -> list[Path]:
    """Returns the chat models that a projector fits: those beside it, and those in a quant's folder there."""
    fitting = [
        file
        for file, model in models.items()
        if model.purpose is Purpose.COMPLETION and header.may_project_into(model)
    ]
    beside = [file for file in fitting if file.parent == projector.parent]
    below = [
        file for file in fitting if file.parent.parent == projector.parent and quant_of(file.parent.name)[0]
    ]
    return beside + below


def _are_one_model(files: list[Path], models: dict[Path, Header]) -> bool:
    """Returns whether the files are quants of one model."""
    headers = (models[file] for file in files)
    return (
        len({(each.architecture, each.layers, str(each.values.get("general.name"))) for each in headers}) == 1
    )


def _settings(file: Path, header: Header, contexts: ContextChooser) -> dict[str, Any]:
    if header.purpose is Purpose.COMPLETION:
        return {"model_param": str(file), "contextsize": contexts.choose(header), "gpulayers": -1}
    context = min(header.number("context_length") or EMBEDDING_CONTEXT, EMBEDDING_CONTEXT)
    return {"embeddingsmodel": str(file), "embeddingsmaxctx": context, "embeddingsgpu": True}


def _find_ggufs(top: Path, left_out: list[str]) -> list[Path]:
    """Follows linked folders, each only once, as a link may lead back up."""
    found, seen = [], set()

    def note(error: OSError) -> None:
        left_out.append(f"{error.filename}: it cannot be read ({error.strerror})")

    for folder, subfolders, names in os.walk(top, onerror=note, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort(key=lambda name: (os.path.islink(Path(folder, name)), name))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if not file.exists():
                left_out.append(f"{file}: it is a link to something that is missing")
            elif file.suffix.lower() == ".gguf" and file.is_file():
                found.append(file)
    return found


def _read_headers(files: list[Path], left_out: list[str]) -> Iterator[tuple[Path, Header]]:
    later_shards = {shard for file in files for shard in shards(file)[1:]}
    for file in (file for file in files if file not in later_shards):
        try:
            if all_shards(file.name)[0] != file.name:
                raise ValueError("the first file of its model is missing")
            yield file, read_header(file)
        except OSError as error:
            left_out.append(f"{file}: cannot read {error.filename} ({error.strerror})")
        except ValueError as error:
            left_out.append(f"{file}: {error}; download it again")


def _names(files: list[Path]) -> dict[Path, str]:
    """Names each file by its stem, with as many folder names before it as make it unique."""
    names = {file: Path(without_shard_number(file.name)).stem for file in files}
    for depth in range(max((len(file.parents) for file in files), default=0)):
        counts = Counter(name.casefold() for name in names.values())
        for file, name in names.items():
            if counts[name.casefold()] > 1 and depth < len(file.parents) - 1:
                names[file] = f"{file.parents[depth].name.lstrip('.')}-{name}"
    return names
