"""A reference to weights on the model hub, and the exact files that it was resolved to. No I/O."""

import re
from enum import StrEnum

import msgspec

from hostler_common.spec.shards import without_shard_number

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
    mistral_format: bool = False  # the folder's `consolidated` weights, in place of the usual ones
    draft: str = ""  # the kind of draft model that is wanted beside a GGUF, such as "mtp"

    def __post_init__(self) -> None:
        _require_repository(self.repository)

    @property
    def weights(self) -> tuple[str, str, str, Layout]:
        """What the `hf:` name says, without the files that flags add. While it stays, so does the commit."""
        return self.repository, self.revision, self.quant, self.layout


class HubFile(msgspec.Struct, frozen=True):
    path: str
    size: int
    hash: str  # its sha256; for a small file the hub has only the SHA-1 that git gives it

    @property
    def has_sha256(self) -> bool:
        return len(self.hash) == 64


class Pin(msgspec.Struct, frozen=True):
    """The bytes that a reference meant when it was resolved. No path in one can leave its folder."""

    repository: str
    commit: str
    files: tuple[HubFile, ...]
    weights: str = ""  # the GGUF that the engine is given; empty for a folder
    projector: str = ""
    draft: str = ""

    def __post_init__(self) -> None:
        _require_repository(self.repository)
        paths = {file.path for file in self.files}
        unlisted = {self.weights, self.projector, self.draft} - {"", *paths}
        if unlisted or not re.fullmatch(r"[0-9a-f]{40}", self.commit):
            raise ValueError(f"the listing of {self.repository} is malformed")
        if not 0 < len(self.files) <= MAX_FILES:
            raise ValueError(f"{self.repository} has more than {MAX_FILES} files for this model, or none")
        for file in self.files:
            if not _stays_inside(file.path):
                raise ValueError(f"{self.repository} lists the unsafe path {file.path[:200]!r}")
            if not (is_hash(file.hash) and 0 <= file.size <= MAX_FILE_BYTES):
                raise ValueError(f"{self.repository} lists {file.path} with no usable hash or size")

    def is_for(self, reference: Reference) -> bool:
        """Returns whether it has what was named. A stored pin's file may only have a similar name."""
        wanted, chosen = (
            f"/{without_shard_number(name).lower()}" for name in (reference.quant, self.weights)
        )
        return self.repository == reference.repository and (
            not wanted.endswith(".gguf") or chosen.endswith(wanted)
        )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


DownloadTarget = Reference | Pin  # a reference is resolved first, and its pin is then downloaded


def is_hash(text: str) -> bool:
    return _HASH.fullmatch(text) is not None


def parse_reference(text: str, layout: Layout) -> Reference:
    """Parses an `hf:` name. Raises ValueError with the remedy."""
    found = _REFERENCE.fullmatch(text.strip())
    if found is None or (found["revision"] and found["late_revision"]):
        raise ValueError("must look like hf:ORG/REPO, hf:ORG/REPO:QUANT or hf:ORG/REPO@REVISION:QUANT")
    quant = found["quant"] or found["file"] or ""
    if quant and layout is Layout.FOLDER:
        raise ValueError("this engine loads a folder of safetensors, which has no :QUANT; remove that part")
    revision = found["revision"] or found["late_revision"] or "main"
    return Reference(found["repository"], revision, quant, layout)


def _require_repository(name: str) -> None:
    if not re.fullmatch(_REPOSITORY, name, re.ASCII):
        raise ValueError("a repository's name must look like ORG/REPO")


def _stays_inside(path: str) -> bool:
    """Returns whether a path stays inside its folder.

    On Windows, a colon names a drive, and dots or spaces at the end of a name are dropped.
    """
    is_plain = len(path) <= 1000 and path.isprintable() and not re.search(r"[\\:]", path)
    return is_plain and all(part and part == part.rstrip(". ") for part in path.split("/"))
