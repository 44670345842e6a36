"""Stands in for the library, with a model in which `revenue` means `sales`, and `overflow` raises.

A text with `slowly` in it waits until the model's folder has a file named `go`.
"""

import time
from pathlib import Path


class SentenceTransformer:
    def __init__(self, folder, device):
        self.prompts, self._gate = {}, Path(folder, "go")
        if not Path(folder).exists():
            raise FileNotFoundError(f"Path {folder} not found")

    def encode_query(self, texts, show_progress_bar):
        while any("slowly" in text for text in texts) and not self._gate.exists():
            time.sleep(0.02)
        if any("overflow" in text for text in texts):
            raise RuntimeError("DefaultCPUAllocator: not enough memory")
        return [[1, 0] if "revenue" in text or "sales" in text else [0, 1] for text in texts]

    encode_document = encode_query
