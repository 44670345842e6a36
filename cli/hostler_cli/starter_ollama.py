"""Reads the models in an Ollama store, for `hostler init`. Their weights stay where they lie. It blocks."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from hostler_common.config.paths import ON_WINDOWS
from hostler_common.spec.gguf import TEMPLATE_KEY, Header, Purpose, read_header

T = TypeVar("T")

MAX_SMALL_FILE_BYTES = 1024 * 1024  # of a manifest, a system prompt or the parameters

_LAYER = "application/vnd.ollama.image."
_DEFAULT_HOST, _DEFAULT_NAMESPACE = "registry.ollama.ai", "library"
_FILE_LAYERS = {"projector": "mmproj", "adapter": "lora"}
_SETTINGS = {
    "num_ctx": "contextsize",
    "num_batch": "batchsize",
    "num_gpu": "gpulayers",
    "num_thread": "threads",
}
# For each of Ollama's parameters, llama-server's flag and KoboldCpp's field.
_SAMPLING = {
    "temperature": ("--temp", "temperature"),
    "top_k": ("--top-k", "top_k"),
    "top_p": ("--top-p", "top_p"),
    "min_p": ("--min-p", "min_p"),
    "typical_p": ("--typical", "typical"),
    "repeat_penalty": ("--repeat-penalty", "rep_pen"),
    "repeat_last_n": ("--repeat-last-n", "rep_pen_range"),
    "presence_penalty": ("--presence-penalty", "presence_penalty"),
    "frequency_penalty": ("--frequency-penalty", ""),
    "seed": ("--seed", "sampler_seed"),
    "num_predict": ("--n-predict", "max_length"),
    "num_keep": ("--keep", ""),
}
_OLLAMAS_OWN_ARCHITECTURES = ("gptoss", "mllama", "qwen25vl")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


@dataclass
class OllamaModel:
    name: str  # as `ollama list` shows it, without `:latest`
    weights: Path
    header: Header
    layers: dict[str, list[Path]] = field(repr=False)  # by their kind
    system: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def model_id(self) -> str:
        """A model is named by its file, and so an alias must give it any name that a file cannot have."""
        return re.sub(r"[/:]" if ON_WINDOWS else "/", "-", self.name)

    def settings(self, *, on_kobold: bool) -> tuple[dict[str, Any], list[str]]:
        """Returns what its Modelfile adds to a `.kcpps`, and the names of what has no place there."""
        settings: dict[str, Any] = {"router_system_prompt": self.system} if self.system else {}
        for kind, key in _FILE_LAYERS.items():
            if files := list(map(str, self.layers.get(kind, ()))):
                settings[key] = files if key == "lora" else files[0]
        left = [
            name for kind, name in (("template", "TEMPLATE"), ("messages", "MESSAGE")) if kind in self.layers
        ]
        flags, defaults = [], {}
        for name, value in self.parameters.items():
            flag, kobold_field = _SAMPLING.get(name, ("", ""))
            if name in _SETTINGS and isinstance(value, int):
                settings[_SETTINGS[name]] = value
            elif name == "stop" and on_kobold:
                defaults["stop_sequence"] = value
            elif isinstance(value, int | float) and (kobold_field if on_kobold else flag):
                flags += [flag, str(value)]
                defaults[kobold_field] = value
            else:
                left.append(f"PARAMETER {name}" + (f" {json.dumps(value)[:200]}" if name == "stop" else ""))
        if defaults:
            settings |= {"gendefaults": json.dumps(defaults)} if on_kobold else {"router_extra_args": flags}
        return settings, left

    def warnings(self) -> Iterator[str]:
        header = self.header
        has_vision = any(name.startswith("v.") for name in header.tensor_bytes)
        if has_vision or header.architecture in _OLLAMAS_OWN_ARCHITECTURES:
            yield "its GGUF is laid out for Ollama's own engine; if it fails, get one made for llama.cpp"
        if header.purpose is Purpose.COMPLETION and TEMPLATE_KEY not in header.values:
            yield "its GGUF has no chat template, and Ollama's cannot be used; give one as jinjatemplate"


class OllamaStore(NamedTuple):
    models: list[OllamaModel]
    left_out: list[str]  # It has a line for each model that cannot be used.

    @property
    def aliases(self) -> dict[str, str]:
        """The model for each name that no file can have."""
        return {model.name: model.model_id for model in self.models if model.name != model.model_id}


def _find_store(top: Path) -> Path | None:
    """Takes the store itself, Ollama's folder, or the home that holds that."""
    folders = (top, top / "models", top / ".ollama/models")
    return next(
        (each for each in folders if os.path.isdir(each / "manifests") and os.path.isdir(each / "blobs")),
        None,
    )


def read_store(top: Path | None) -> OllamaStore:
    """Returns an empty one if there is no store at `top`."""
    models: list[OllamaModel] = []
    left_out: list[str] = []
    if not (store := top and _find_store(top.absolute())):
        return OllamaStore(models, left_out)
    if not os.access(manifests := store / "manifests", os.R_OK | os.X_OK):
        left_out.append(f"{manifests}: it cannot be read; run this as a user who can read Ollama's files")
    for file in sorted(manifests.glob("*/*/*/[!.]*")):
        name = _name_of(*file.relative_to(manifests).parts)
        try:
            models.append(_read_model(name, file, store))
        except OSError as error:
            left_out.append(f"{name}: cannot read {error.filename} ({error.strerror})")
        except ValueError as error:
            left_out.append(f"{name}: {error}")
    return OllamaStore(models, left_out)


def _name_of(host: str, namespace: str, model: str, tag: str) -> str:
    path = (
        [host, namespace] if host != _DEFAULT_HOST else [namespace] if namespace != _DEFAULT_NAMESPACE else []
    )
    return "/".join([*path, model]) + ("" if tag == "latest" else f":{tag}")


def _read_model(name: str, file: Path, store: Path) -> OllamaModel:
    layers: dict[str, list[Path]] = {}
    for layer in _decoded(file, _Manifest).layers or ():
        if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", layer.digest):
            raise ValueError(f"{file} is damaged; pull the model again")
        blob = store / "blobs" / layer.digest.replace(":", "-")
        layers.setdefault(layer.media_type.removeprefix(_LAYER), []).append(blob)
    if len(layers.get("model", ())) != 1:
        raise ValueError("it is not one GGUF on this host, as a cloud model or one for MLX is not")
    model = OllamaModel(name, layers["model"][0], read_header(layers["model"][0]), layers)
    for blob in layers.get("system", ()):
        model.system = _small_file(blob).decode(errors="replace")
    for blob in layers.get("params", ()):
        model.parameters = _decoded(blob, dict[str, Any])
    return model


def _decoded(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(_small_file(file), type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(f"{file} is damaged; pull the model again") from None


def _small_file(file: Path) -> bytes:
    if file.stat().st_size > MAX_SMALL_FILE_BYTES or not file.is_file():
        raise ValueError(f"{file} is not a file of under {MAX_SMALL_FILE_BYTES} bytes")
    return file.read_bytes()
