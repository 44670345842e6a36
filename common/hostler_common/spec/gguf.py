"""Reads a GGUF's header: what the model is for, its shape, and the sizes of its tensors. Blocking.

The `gguf` package takes seconds and loads numpy for this, as it builds every entry of the vocabulary.
"""

import os
import re
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from hostler_common.spec.shards import shards

MAX_ENTRIES = 100_000  # of keys, and of tensors
MAX_STRINGS = 4_000_000  # in all lists together; a large vocabulary and its merges have 800,000
MAX_KEPT_LENGTH = 1024  # of a longer list or text, only the length is kept
MAX_LAYERS = 1024
MAX_DIMENSIONS = 8
MAX_TEMPLATE_BYTES = 256 * 1024
MAX_KNOWN_HEADERS = 1000
TEMPLATE_KEY = "tokenizer.chat_template"
BLOCK_NAME = re.compile(r"blk\.(\d{1,9})\.")  # A layer's tensors begin with its number.

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LAST_POOLING, _RANK_POOLING = 3, 4
_CHUNK_BYTES = 1024 * 1024
_PACKING_VERSION = 1  # Raise it when a header is read differently, as nodes save them.
_SETTLED_SECONDS = 2
_MAX_PACKED_TENSORS = 10_000
_ENCODERS = re.compile(r".*bert.*|t5encoder|.*-embed.*")
_MTP_HEADS = re.compile(r".*[-_](assistant|mtp)")
_NOT_FOR_TEXT = re.compile(
    r"flux\d?|sd\d|sdxl|aura|wan|ltxv|hyvid|hidream|cosmos|lumina\d|qwen_image|whisper|wavtokenizer-dec"
)


class Purpose(StrEnum):
    """The first three are capabilities."""

    COMPLETION = "completion"
    EMBEDDING = "embedding"
    RERANK = "rerank"
    PROJECTOR = "projector"
    DRAFT = "draft"  # It predicts tokens from another model's hidden state, and cannot run alone.
    OTHER = "other"

    @property
    def is_model(self) -> bool:
        return self in (Purpose.COMPLETION, Purpose.EMBEDDING, Purpose.RERANK)

    @property
    def description(self) -> str:
        """What a file is, for one that is no model."""
        kinds = {Purpose.PROJECTOR: "a projector", Purpose.DRAFT: "a draft model"}
        return f"{kinds[self]}, which only works beside a model" if self in kinds else "not a text model"


class CutShort(ValueError):
    def __init__(self) -> None:
        super().__init__("it is cut short")


@dataclass
class Header:
    values: dict[str, Any] = field(default_factory=dict)
    tensor_bytes: Counter[str] = field(default_factory=Counter)  # by name, over all shards
    parameters: int = 0

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    def get(self, key: str) -> Any:
        """Returns the value of a key that begins with the architecture."""
        return self.values.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """Returns a key's number, the largest if each layer has its own, or 0 if it is missing."""
        return max(self.by_layer(key, 1))

    def by_layer(self, key: str, layers: int) -> list[int]:
        value = self.get(key)
        listed = value if isinstance(value, list) and value else [value] * layers
        return [max(item, 0) if isinstance(item, int) else 0 for item in listed]

    @property
    def layers(self) -> int:
        return min(self.number("block_count"), MAX_LAYERS)

    @property
    def vocabulary(self) -> int:
        tokens = self.values.get("tokenizer.ggml.tokens")
        counted = len(tokens) if isinstance(tokens, list | range) else 0
        return counted or self.number("vocab_size")

    @property
    def declares_pooling(self) -> bool:
        return self.number("pooling_type") > 0

    @property
    def pools_last_token(self) -> bool:
        return self.number("pooling_type") == _LAST_POOLING and not self.is_encoder

    @property
    def is_encoder(self) -> bool:
        """Whether it is an encoder, which cannot generate and has no KV cache."""
        return self.get("attention.causal") is False or _ENCODERS.fullmatch(self.architecture) is not None

    @property
    def cannot_generate(self) -> bool:
        return self.purpose in (Purpose.EMBEDDING, Purpose.RERANK) and self.is_encoder

    @property
    def mtp_layers(self) -> int:
        """How many of its last layers are for multi-token prediction, and so run only to draft."""
        return min(self.number("nextn_predict_layers"), self.layers)

    @property
    def has_mtp_tensors(self) -> bool:
        return any("nextn." in name for name in self.tensor_bytes)

    @property
    def draft_type(self) -> str:
        """How llama.cpp drafts with it, or "" for a model that can run alone."""
        if self.architecture in ("eagle3", "dflash"):
            return self.architecture
        is_head = _MTP_HEADS.fullmatch(self.architecture) or (self.has_mtp_tensors and not self._has_trunk())
        return "mtp" if is_head else ""

    def _has_trunk(self) -> bool:
        blocks = (int(found[1]) for name in self.tensor_bytes if (found := BLOCK_NAME.match(name)))
        return min(blocks, default=MAX_LAYERS) < self.layers - max(self.mtp_layers, 1)

    def may_project_into(self, model: "Header") -> bool:
        """Returns whether a projector's output has the model's width, as far as their headers say."""
        widths = {self.number(f"{kind}.projection_dim") for kind in ("vision", "audio")} - {0}
        # In older conversions, which have no type, that key is about something else.
        is_known = self.values.get("general.type") == "mmproj" and widths and model.number("embedding_length")
        return not is_known or model.number("embedding_length") in widths

    @property
    def purpose(self) -> Purpose:
        kind = self.values.get("general.type")
        if kind == "mmproj" or self.architecture == "clip":
            return Purpose.PROJECTOR
        if (
            kind in ("adapter", "imatrix")
            or not self.architecture
            or _NOT_FOR_TEXT.fullmatch(self.architecture)
        ):
            return Purpose.OTHER
        if self.draft_type:
            return Purpose.DRAFT
        # Older conversions of a cross-encoder name no pooling, and have only its scoring head to show.
        has_head = self.is_encoder and not self.declares_pooling and "cls.weight" in self.tensor_bytes
        if self.number("pooling_type") == _RANK_POOLING or has_head:
            return Purpose.RERANK
        is_embedder = self.declares_pooling or _ENCODERS.fullmatch(self.architecture)
        return Purpose.EMBEDDING if is_embedder else Purpose.COMPLETION


class KnownHeaders:
    """Remembers each file's header until the file changes, as a vocabulary takes 0.1 s to pass over."""

    def __init__(self) -> None:
        self.packed: dict[
            bytes, tuple[str, bytes]
        ] = {}  # It has each path's stamp and header, and is only replaced.
        self._lock = threading.Lock()

    def of(self, path: Path) -> Header:
        """Raises as `read_header` does."""
        with path.open("rb") as file:
            status, key = os.fstat(file.fileno()), os.fsencode(path)
            stamp = f"{_PACKING_VERSION} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            known_stamp, packed = self.packed.get(key, ("", b""))
            if known_stamp == stamp:
                with suppress(ValueError, TypeError):
                    values, tensor_bytes, parameters = msgspec.msgpack.decode(packed, ext_hook=_unpack_list)
                    return Header(values, Counter(tensor_bytes), int(parameters))
            header = parse_header(file, status.st_size)
        # A file that has just been written may change again within one tick of its clock.
        if (
            time.time() - status.st_ctime > _SETTLED_SECONDS
            and len(header.tensor_bytes) <= _MAX_PACKED_TENSORS
        ):
            parts = header.values, dict(header.tensor_bytes), str(header.parameters)
            with self._lock, suppress(OverflowError):
                others = [each for each in self.packed.items() if each[0] != key][-MAX_KNOWN_HEADERS:]
                self.packed = dict(
                    [*others, (key, (stamp, msgspec.msgpack.encode(parts, enc_hook=_pack_list)))]
                )
        return header


def _pack_list(skipped: range) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(0, str(skipped.stop).encode())


def _unpack_list(_: int, length: memoryview) -> range:
    return range(int(bytes(length)))


KNOWN_HEADERS = KnownHeaders()


def read_header(path: Path) -> Header:
    """Reads the header of a GGUF and its shards. Raises OSError, or ValueError with the cause."""
    header = Header()
    for shard in shards(path):
        part = KNOWN_HEADERS.of(shard)
        header.parameters += part.parameters
        header.values = part.values | header.values
        header.tensor_bytes.update(part.tensor_bytes)
    return header


def parse_header(start: BinaryIO, size: int) -> Header:
    """Parses the start of one file of `size` bytes. Raises ValueError, which is CutShort if it ends early."""
    reader = _Reader(start, size)
    values, tensor_bytes = reader.read()
    return Header(values, Counter(tensor_bytes), reader.parameters)


def header_of(location: str) -> Header | None:
    """Returns a GGUF's header, or None for a URL or an unreadable file, which the engine may still load."""
    try:
        return read_header(Path(location))
    except (OSError, ValueError):
        return None


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._strings_left = MAX_STRINGS
        self.parameters = 0

    def read(self) -> tuple[dict[str, Any], dict[str, int]]:
        if self._file.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise ValueError("its GGUF version is unknown")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise ValueError("its header is damaged")
        values = dict(self._entry() for _ in range(key_count))
        offsets = sorted(self._tensor() for _ in range(tensor_count))
        # The gaps between offsets give the sizes, with no table of the many quantisation types.
        data_bytes = self._size - self._file.tell()
        if offsets and offsets[-1][0] > data_bytes:
            raise CutShort
        ends = [offset for offset, _ in offsets[1:]] + [data_bytes]
        sizes = {name: end - offset for (offset, name), end in zip(offsets, ends, strict=False)}
        return values, sizes or {"": data_bytes}

    def _entry(self) -> tuple[str, Any]:
        key, (kind,) = self._string(), self._numbers("I")
        is_template = kind == _STRING and key in (TEMPLATE_KEY, f"{TEMPLATE_KEY}.tool_use")
        return key, self._string(MAX_TEMPLATE_BYTES) if is_template else self._value(kind)

    def _tensor(self) -> tuple[int, str]:
        name, (dimensions,) = self._string(), self._numbers("I")
        if dimensions > MAX_DIMENSIONS:
            raise ValueError("its header is damaged")
        *shape, _, offset = self._numbers(f"{dimensions}QIQ")  # the type comes between
        self.parameters += prod(shape)
        return offset, name

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._string()
        kind, count = self._numbers("IQ") if kind == _ARRAY else (None, 0)
        if kind in _NUMBERS and count <= MAX_KEPT_LENGTH:
            return list(self._numbers(f"{count}{_NUMBERS[kind]}"))
        if kind in _NUMBERS:
            self._skip(count * struct.calcsize(_NUMBERS[kind]))
        elif kind == _STRING and count <= self._strings_left:
            self._strings_left -= count
            self._skip_strings(count)
        else:
            raise ValueError("its header is damaged")
        return range(count)

    def _skip_strings(self, count: int) -> None:
        """Skips strings in chunks, as a read for each would take three times as long."""
        length_at = struct.Struct("<Q").unpack_from
        while count:
            chunk, position = self._file.read(_CHUNK_BYTES), 0
            if (last := len(chunk) - 8) < 0:
                raise CutShort
            while count and position <= last:
                position += 8 + length_at(chunk, position)[0]
                count -= 1
            self._skip(position - len(chunk))

    def _string(self, most: int = MAX_KEPT_LENGTH) -> str:
        (length,) = self._numbers("Q")
        kept = min(length, most)
        (text,) = self._numbers(f"{kept}s")
        self._skip(length - kept)
        return str(text, errors="replace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        try:
            return struct.unpack(f"<{layout}", self._file.read(struct.calcsize(f"<{layout}")))
        except struct.error:
            raise CutShort from None

    def _skip(self, length: int) -> None:
        if self._file.tell() + length > self._size:
            raise CutShort
        self._file.seek(length, os.SEEK_CUR)
