"""`python shallow_model.py FROM TO` makes a model that reads a coding agent's prompt in seconds on a CPU.

FROM is SmolLM2's folder. TO gets its first layer alone, a longer context, and Qwen's names for three of its
special tokens, so that engines take it for a model that can fill in the middle. What it writes is nonsense.
"""

import json
import re
import struct
import sys
from pathlib import Path

CONTEXT = 24576
RENAMED = {
    "<issue_start>": "<|fim_prefix|>",
    "<issue_comment>": "<|fim_suffix|>",
    "<issue_closed>": "<|fim_middle|>",
}


def first_layer(weights):
    (length,) = struct.unpack("<Q", weights[:8])
    header, data = {}, bytearray()
    for name, tensor in json.loads(weights[8 : 8 + length]).items():
        if name != "__metadata__" and not re.match(r"model\.layers\.[1-9]", name):
            start, end = (8 + length + offset for offset in tensor["data_offsets"])
            header[name] = tensor | {"data_offsets": [len(data), len(data) + end - start]}
            data += weights[start:end]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.mkdir(parents=True, exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    changes = {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    (target / "config.json").write_text(json.dumps(config | changes))
    (target / "model.safetensors").write_bytes(first_layer((source / "model.safetensors").read_bytes()))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = re.sub("|".join(RENAMED), lambda found: RENAMED[found[0]], (source / name).read_text())
        (target / name).write_text(text)
