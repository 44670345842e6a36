"""Chooses the files of a repository that a reference means. No I/O.

A name only says which files are worth a look. What a GGUF is comes from its header.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import PurePosixPath

from hostler_common.spec.gguf import Header, Purpose
from hostler_common.spec.hub import HubFile, Layout, Pin, Reference
from hostler_common.spec.hub_names import QUANT
from hostler_common.spec.shards import all_shards, without_shard_number

MAX_HEADERS = 16  # that are read to find the model, and as many for its projector and its draft model
MAX_CHOICES = 40  # that a message lists

_QUANT = re.compile(rf"(?<![A-Z0-9])({QUANT})(?![A-Z0-9])", re.IGNORECASE)
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # as for llama.cpp's `-hf`
_SIDECAR_HINT = re.compile(r"proj|vision|mtp|draft|eagle|dflash|dspark|assistant", re.IGNORECASE)
# No pickles, which run code when they are loaded.
_SETTINGS = re.compile(r".*\.(json|txt|model|model\.v\d\w*|jinja|tiktoken)")
_USED_SUBFOLDERS = re.compile(r"\.|\d+_\w+|additional_chat_templates")

ReadHeader = Callable[[HubFile], Header | None]  # It gives None for a file that has no readable header.


def choose_files(reference: Reference, commit: str, listing: Sequence[HubFile], read: ReadHeader) -> Pin:
    """Raises ValueError with the remedy."""
    has_safetensors = any(re.fullmatch(r"[^/]+\.safetensors", file.path) for file in listing)
    has_ggufs = any(file.path.lower().endswith(".gguf") for file in listing)
    name, layout = reference.repository, reference.layout
    if layout is Layout.FOLDER or (layout is Layout.EITHER and has_safetensors and not reference.quant):
        if not has_safetensors:
            remedy = (
                "for its GGUF files, use engine: llama.cpp" if has_ggufs else "name a repository that has"
            )
            raise ValueError(f"{name} has no .safetensors file; {remedy}")
        return Pin(name, commit, _folder_files(listing, reference))
    if not has_ggufs:
        remedy = "name a GGUF repository" + (", or use engine: vllm or sglang" if has_safetensors else "")
        raise ValueError(f"{name} has no GGUF model; {remedy}")
    ggufs = _Ggufs(reference, listing, read)
    model = ggufs.model()
    chosen = (model, ggufs.projector(model), ggufs.draft(model) if reference.draft else None)
    files = tuple(shard for file in chosen if file for shard in ggufs.shards(file))
    return Pin(name, commit, files, *(file.path if file else "" for file in chosen))


def is_folder_setting(path: str, *, with_code: bool) -> bool:
    """Returns whether an engine reads this file, such as a config or a tokenizer, beside the weights."""
    is_read = _SETTINGS.fullmatch(path) is not None or (with_code and path.endswith(".py"))
    return is_read and _is_in_used_folder(path)


def quant_of(path: str) -> tuple[str, int]:
    """Returns the quantization's name and bit width, as far as the path shows them."""
    found = _QUANT.findall(path)
    return (found[-1][0].upper(), int(found[-1][1])) if found else ("", 0)


def closeness(model: str, other: str) -> tuple[int, int, int]:
    """Orders the paths of projectors or draft models by nearest folder, likest name and closest bit width."""
    folders = [*PurePosixPath(model).parents, PurePosixPath(other).parent]
    shared_words = set(_words(model)) & set(_words(other))
    bits = abs(quant_of(other)[1] - quant_of(model)[1])
    return folders.index(PurePosixPath(other).parent), -len(shared_words), bits


def _words(path: str) -> list[str]:
    """Returns the words of a path, which are the same for each quant and shard of one model."""
    words = re.findall(r"[^-_./ ]+", _QUANT.sub("", without_shard_number(path)).lower())
    return list(dict.fromkeys(words))


def _is_in_used_folder(path: str) -> bool:
    return _USED_SUBFOLDERS.fullmatch(str(PurePosixPath(path).parent)) is not None


def _folder_files(listing: Sequence[HubFile], reference: Reference) -> tuple[HubFile, ...]:
    """Returns one copy of the weights, with their config and tokenizer. Mistral's repositories have two."""
    wanted, other = ("consolidated", "model") if reference.mistral_format else ("model", "consolidated")
    has_wanted = any(re.fullmatch(rf"{wanted}[^/]*\.safetensors", file.path) for file in listing)
    if reference.mistral_format and not has_wanted:
        raise ValueError(f"{reference.repository} has no consolidated.safetensors; remove the mistral format")
    return tuple(
        file
        for file in listing
        if is_folder_setting(file.path, with_code=reference.with_code)
        or (file.path.endswith(".safetensors") and _is_in_used_folder(file.path))
        if not (has_wanted and re.match(rf"{other}[^/]*\.safetensors", file.path))
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:200] for name in sorted(set(names))[:MAX_CHOICES])


class _Ggufs:
    """The GGUFs of one repository. One that is split over several files stands here by its first."""

    def __init__(self, reference: Reference, listing: Sequence[HubFile], read: ReadHeader) -> None:
        self._reference = reference
        self._repository = reference.repository
        self._read = cache(read)
        self._by_path = {file.path: file for file in listing if file.path.lower().endswith(".gguf")}
        self._files = [file for path, file in self._by_path.items() if all_shards(path)[0] == path]

    def shards(self, file: HubFile) -> list[HubFile]:
        paths = all_shards(file.path)
        if missing := next((path for path in paths if path not in self._by_path), None):
            raise ValueError(
                f"{self._repository} lacks {missing[:200]!r}, a part of this model; choose another quant"
            )
        return [self._by_path[path] for path in paths]

    def model(self) -> HubFile:
        wanted = self._reference.quant
        attempts = [self._matching(quant) for quant in ([wanted] if wanted else _DEFAULT_QUANTS)]
        for matching in attempts if wanted else [*attempts, self._files]:
            if len(matching) > MAX_HEADERS:
                raise self._ambiguous(matching)
            if models := [file for file in matching if self._purpose(file).is_model]:
                return self._only_one(models)
        if wanted and attempts[0]:
            file = attempts[0][0]
            cause = f"'s {file.path[:200]} is {self._purpose(file).description}"
        else:
            cause = f" has no {wanted or 'GGUF model'}"
        others = [file.path for file in self._files if file not in attempts[0] and "mmproj" not in file.path]
        if not wanted.lower().endswith(".gguf"):
            others = [quant_of(path)[0] or path for path in others]
        remedy = f"choose from {_listed(others)}" if wanted and others else "name another repository"
        raise ValueError(f"{self._repository}{cause}; {remedy}")

    def projector(self, model: HubFile) -> HubFile | None:
        folders, header = PurePosixPath(model.path).parents, self._read(model)
        nearby = [file for file in self._others(model) if PurePosixPath(file.path).parent in folders]
        for file in nearby[:MAX_HEADERS]:
            if self._purpose(file) is Purpose.PROJECTOR:
                projector = self._read(file)
                if header is None or projector is None or projector.may_project_into(header):
                    return file
        return None

    def draft(self, model: HubFile) -> HubFile | None:
        wanted, header = self._reference.draft, self._read(model)
        is_mtp = wanted == "mtp"
        if is_mtp and header and header.has_mtp_tensors:
            return None
        # The kinds that descend from DFlash have its architecture, and only their names tell them apart.
        kind = wanted if wanted in ("mtp", "eagle3") else "dflash"
        for file in sorted(
            self._others(model)[:MAX_HEADERS], key=lambda file: wanted not in file.path.lower()
        ):
            if (found := self._read(file)) and found.draft_type == kind:
                return file
        if is_mtp and header and header.mtp_layers:  # They lie in a later shard.
            return None
        remedy = "remove that type, or give --model-draft with a path"
        raise ValueError(f"{self._repository} has no draft model for --spec-type draft-{wanted}; {remedy}")

    def _others(self, model: HubFile) -> list[HubFile]:
        """Returns the files that are no mere quant of the model, with its likeliest companions first."""
        others = [file for file in self._files if _words(file.path) != _words(model.path)]
        return sorted(
            others, key=lambda file: (not _SIDECAR_HINT.search(file.path), closeness(model.path, file.path))
        )

    def _matching(self, wanted: str) -> list[HubFile]:
        if not wanted.lower().endswith(".gguf"):
            # Q4_K_M must not mean UD-Q4_K_M while a file has the very name.
            pattern = re.compile(rf"(^|[-./]){re.escape(wanted)}([./-]|$)", re.IGNORECASE)
            exact = [file for file in self._files if quant_of(file.path)[0] == wanted.upper()]
            return exact or [file for file in self._files if pattern.search(file.path)]
        name = without_shard_number(wanted).lower()
        whole = {file: without_shard_number(file.path).lower() for file in self._files}
        return (
            [file for file in self._files if file.path == all_shards(wanted)[0]]
            or [file for file, path in whole.items() if path == name]
            or [file for file, path in whole.items() if path.endswith(f"/{name}")]
        )

    def _purpose(self, file: HubFile) -> Purpose:
        if header := self._read(file):
            return header.purpose
        # An engine may know a version of the format that we do not.
        return Purpose.PROJECTOR if "mmproj" in file.path.lower() else Purpose.COMPLETION

    def _only_one(self, models: list[HubFile]) -> HubFile:
        """Some repositories have the same model both whole and in shards."""
        if len({without_shard_number(file.path) for file in models}) > 1:
            raise self._ambiguous(models)
        return min(models, key=lambda file: len(file.path))

    def _ambiguous(self, files: list[HubFile]) -> ValueError:
        quant = self._reference.quant
        cause = f"{self._repository} has several models{f' for {quant}' if quant else ''}"
        choices = _listed(file.path for file in files)
        return ValueError(f"{cause}; name one as hf:{self._repository}/FILE, from {choices}")
