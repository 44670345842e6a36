"""From `hf:ORG/REPO:QUANT` to the exact files that it means on the model hub. No I/O."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import PurePosixPath

import msgspec

from hostler_common.spec.shards import all_shards

MAX_FILES = 1000  # of one model
MAX_FILE_BYTES = 2**53  # so that a model's sum fits the node route's 64 bits

_REPOSITORY = r"\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?"
_WORD = r"\w[\w./+-]{0,254}"
_REFERENCE = re.compile(
    rf"hf:(?://)?(?P<repository>{_REPOSITORY})(?:@(?P<revision>{_WORD}))?"
    rf"(?::(?P<quant>{_WORD})(?:@(?P<late_revision>{_WORD}))?|/(?P<file>{_WORD}\.gguf))?",
    re.IGNORECASE | re.ASCII,
)
_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_QUANT = re.compile(r"(?:^|[-./])((?:UD-)?(?:[IT]?Q|B?F|MXFP)(\d+)\w*)(?=[.-])", re.IGNORECASE)
# These two are llama.cpp's rules for `-hf`, so that a name means the same file in both.
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# No pickles, which run code when they are loaded.
_FOLDER_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")
_USED_SUBFOLDERS = re.compile(r"\.|\d+_\w+|additional_chat_templates")


class Layout(StrEnum):
    """What an engine loads."""

    GGUF = "gguf"
    FOLDER = "folder"  # of safetensors
    EITHER = "either"


class Reference(msgspec.Struct, frozen=True):
    """Weights as their owner names them. What that means may change with the next commit."""

    repository: str
    revision: str
    quant: str  # or a file's name
    layout: Layout
    with_code: bool = False  # the folder's Python files too

    def __post_init__(self) -> None:
        _require_repository(self.repository)


class HubFile(msgspec.Struct, frozen=True):
    path: str
    size: int
    hash: str  # its sha256; for a small file the hub has only the SHA-1 that git gives it


class Pin(msgspec.Struct, frozen=True):
    """The bytes that a reference meant when it was resolved. No path in one can leave its folder."""

    repository: str
    commit: str
    files: tuple[HubFile, ...]
    weights: str = ""  # the GGUF that the engine is given; empty for a folder
    projector: str = ""

    def __post_init__(self) -> None:
        _require_repository(self.repository)
        paths = {file.path for file in self.files}
        if not re.fullmatch(r"[0-9a-f]{40}", self.commit) or {self.weights, self.projector} - {"", *paths}:
            raise ValueError(f"the listing of {self.repository} is malformed")
        if not 0 < len(self.files) <= MAX_FILES:
            raise ValueError(f"{self.repository} has more than {MAX_FILES} files for this model, or none")
        for file in self.files:
            if not _stays_inside(file.path):
                raise ValueError(f"{self.repository} lists the unsafe path {file.path[:200]!r}")
            if not (is_hash(file.hash) and 0 <= file.size <= MAX_FILE_BYTES):
                raise ValueError(f"{self.repository} lists {file.path} with no usable hash or size")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


DownloadTarget = Reference | Pin  # a reference is resolved first, and its pin is then downloaded


def names_hub(location: str) -> bool:
    return location.strip().lower().startswith("hf:")


def is_hash(text: str) -> bool:
    return _HASH.fullmatch(text) is not None


def parse_reference(text: str, layout: Layout, *, with_code: bool = False) -> Reference:
    """Parses an `hf:` name. Raises ValueError with the remedy."""
    found = _REFERENCE.fullmatch(text.strip())
    if found is None or (found["revision"] and found["late_revision"]):
        raise ValueError("must look like hf:ORG/REPO, hf:ORG/REPO:QUANT or hf:ORG/REPO@REVISION:QUANT")
    quant = found["quant"] or found["file"] or ""
    if quant and layout is Layout.FOLDER:
        raise ValueError("this engine loads a folder of safetensors, which has no :QUANT; remove that part")
    revision = found["revision"] or found["late_revision"] or "main"
    return Reference(found["repository"], revision, quant, layout, with_code and layout is not Layout.GGUF)


def choose_files(reference: Reference, commit: str, listing: Sequence[HubFile]) -> Pin:
    """Picks the files of a repository that a reference means. Raises ValueError with the remedy."""
    has_safetensors = any(re.fullmatch(r"[^/]+\.safetensors", file.path) for file in listing)
    models = [file for file in listing if _is_model(file.path)]
    name, layout = reference.repository, reference.layout
    if layout is Layout.FOLDER or (layout is Layout.EITHER and has_safetensors and not reference.quant):
        if not has_safetensors:
            remedy = "for its GGUF files, use engine: llama.cpp" if models else "name a repository that has"
            raise ValueError(f"{name} has no .safetensors file; {remedy}")
        return Pin(name, commit, _folder_files(listing, reference.with_code))
    if not models:
        remedy = "name a GGUF repository" + (", or use engine: vllm or sglang" if has_safetensors else "")
        raise ValueError(f"{name} has no GGUF model; {remedy}")
    shards = _shards(_chosen_model(reference, models), models, name)
    projector = _projector(shards[0].path, listing)
    files = (*shards, projector) if projector else shards
    return Pin(name, commit, files, shards[0].path, projector.path if projector else "")


def _require_repository(name: str) -> None:
    if not re.fullmatch(_REPOSITORY, name, re.ASCII):
        raise ValueError("a repository's name must look like ORG/REPO")


def _stays_inside(path: str) -> bool:
    """Returns whether a path stays inside its folder.

    On Windows, a colon names a drive, and dots or spaces at the end of a name are dropped.
    """
    is_plain = len(path) <= 1000 and path.isprintable() and not re.search(r"[\\:]", path)
    return is_plain and all(part and part == part.rstrip(". ") for part in path.split("/"))


def _is_model(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    return name.endswith(".gguf") and not any(word in name for word in _NOT_MODELS)


def _chosen_model(reference: Reference, models: Sequence[HubFile]) -> HubFile:
    for quant in [reference.quant] if reference.quant else _DEFAULT_QUANTS:
        pattern = re.compile(rf"(^|[-./]){re.escape(quant)}([.-]|$)", re.IGNORECASE)
        matching = [file for file in models if pattern.search(file.path)]
        if matching:
            return next((file for file in matching if file.path == quant), matching[0])
    if not reference.quant:
        return models[0]
    offered = sorted({_quant(file.path)[0] or file.path[:100] for file in models})
    raise ValueError(
        f"{reference.repository} has no {reference.quant}; choose from {', '.join(offered[:40])}"
    )


def _quant(path: str) -> tuple[str, int]:
    """Returns the quantization's name and bit width, as far as the path shows them."""
    found = _QUANT.findall(path)
    return (found[-1][0].upper(), int(found[-1][1][:3])) if found else ("", 0)


def _shards(chosen: HubFile, models: Sequence[HubFile], repository: str) -> tuple[HubFile, ...]:
    by_path, paths = {file.path: file for file in models}, all_shards(chosen.path)
    if missing := next((path for path in paths if path not in by_path), None):
        raise ValueError(f"{repository} lacks {missing[:200]!r}, a part of this model; choose another quant")
    return tuple(by_path[path] for path in paths)


def _projector(model: str, listing: Sequence[HubFile]) -> HubFile | None:
    """Finds the projector in the model's folder or above it, by nearest folder and then closest bit width."""
    distances = {folder: distance for distance, folder in enumerate(PurePosixPath(model).parents)}
    bits = _quant(model)[1]
    candidates = [
        file
        for file in listing
        if re.search(r"mmproj[^/]*\.gguf\Z", file.path, re.IGNORECASE)
        and PurePosixPath(file.path).parent in distances
    ]
    return min(
        candidates,
        key=lambda file: (distances[PurePosixPath(file.path).parent], abs(_quant(file.path)[1] - bits)),
        default=None,
    )


def _folder_files(listing: Sequence[HubFile], with_code: bool) -> tuple[HubFile, ...]:
    """Returns one copy of the weights, with their config and tokenizer."""
    suffixes = (*_FOLDER_SUFFIXES, ".py") if with_code else _FOLDER_SUFFIXES
    has_standard_names = any(re.fullmatch(r"model[^/]*\.safetensors", file.path) for file in listing)
    return tuple(
        file
        for file in listing
        if file.path.endswith(suffixes)
        and _USED_SUBFOLDERS.fullmatch(str(PurePosixPath(file.path).parent))
        and not (has_standard_names and file.path.startswith("consolidated"))  # Mistral's second copy
    )
