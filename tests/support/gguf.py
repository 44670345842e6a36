"""Writes GGUF files that have a real header, and a hole in place of their tensors."""

import struct
import tempfile
from pathlib import Path

LLAMA_8B = {
    "block_count": 32,
    "context_length": 131072,
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "vocab_size": 128256,
}
_SHAPE = {"block_count": 2, "embedding_length": 64}
_TRUNK = {"token_embd.weight": 8, "blk.0.attn_q.weight": 8, "blk.1.attn_q.weight": 8}
_WITH_MTP = {"block_count": 3, "embedding_length": 64, "nextn_predict_layers": 1}
_MTP = {"token_embd.weight": 8, "blk.2.attn_q.weight": 8, "blk.2.nextn.eh_proj.weight": 8}
# The arguments of `write_gguf` for each kind of file, as llama.cpp's converter writes it.
KINDS = {
    "model": ("qwen35", _SHAPE, _TRUNK),
    "wide model": ("qwen35", {**_SHAPE, "embedding_length": 128}, _TRUNK, {"general.name": "wide"}),
    "model with mtp": ("qwen35", _WITH_MTP, _TRUNK | _MTP),
    "mtp": ("qwen35", _WITH_MTP, _MTP),
    "assistant": ("gemma4-assistant", _SHAPE, _TRUNK),
    "eagle3": ("eagle3", _SHAPE, _TRUNK),
    "projector": ("clip", {"vision.projection_dim": 64}, None, {"general.type": "mmproj"}),
    "wide projector": ("clip", {"vision.projection_dim": 128}, None, {"general.type": "mmproj"}),
    "imatrix": ("", {}, None, {"general.type": "imatrix"}),
}
_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value):
    if isinstance(value, str):
        return 8, _text(value)
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    kind, layout = _TYPES[type(value)]
    return kind, struct.pack(f"<{layout}", value)


def gguf_bytes(*arguments, **options):
    """The bytes of a small file, for a hub."""
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(Path(folder, "m.gguf"), *arguments, **options).read_bytes()


def write_gguf(file, architecture="llama", shape=None, tensors=None, keys=None):
    """`shape` has the keys that begin with the architecture, and `tensors` a size for each name."""
    values = {"general.architecture": architecture, **(keys or {})}
    values |= {f"{architecture}.{key}": value for key, value in (shape or {}).items()}
    tensors = {"token_embd.weight": 64} if tensors is None else tensors
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values)), 0
    for key, value in values.items():
        kind, data = _typed(value)
        header += _text(key) + struct.pack("<I", kind) + data
    for name, size in tensors.items():
        header += _text(name) + struct.pack("<IQIQ", 1, size, 0, offset)
        offset += size
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as handle:
        handle.write(header)
        handle.truncate(len(header) + offset)
    return file
