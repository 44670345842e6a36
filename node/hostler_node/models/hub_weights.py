"""Finds the `hf:` name in a model's settings, and puts the downloaded files in its place. No I/O."""

from dataclasses import replace
from pathlib import Path

from hostler_common.spec.hub import Layout, Pin, Reference, names_hub, parse_reference
from hostler_node.models.document import ServerDocument
from hostler_node.models.kcpps import HUB_KEYS, Kcpps


def reference_of(source: Kcpps | ServerDocument) -> Reference | None:
    if isinstance(source, ServerDocument):
        return source.reference
    key = _hub_key(source)
    return parse_reference(getattr(source.settings, key), Layout.GGUF) if key else None


def with_downloaded(source: Kcpps | ServerDocument, pin: Pin, folder: Path) -> Kcpps | ServerDocument:
    weights = str(folder / pin.weights)
    if isinstance(source, ServerDocument):
        return replace(source, server=replace(source.server, weights=weights))
    paths = {_hub_key(source): weights}
    if pin.projector and "model_param" in paths and not source.settings.mmproj:
        paths["mmproj"] = str(folder / pin.projector)
    # `model` is the older name of `model_param`.
    raw = {key: value for key, value in source.raw.items() if not (key == "model" and "model_param" in paths)}
    return replace(source, settings=source.settings.model_copy(update=paths), raw=raw | paths)


def _hub_key(source: Kcpps) -> str:
    return next((key for key in HUB_KEYS if names_hub(getattr(source.settings, key))), "")
