"""Stands in for the library, with a model in which `revenue` means `sales`, and `overflow` raises."""

from pathlib import Path


class SentenceTransformer:
    def __init__(self, folder, device):
        self.prompts = {}
        if not Path(folder).exists():
            raise FileNotFoundError(f"Path {folder} not found")

    def encode_query(self, texts, show_progress_bar):
        if any("overflow" in text for text in texts):
            raise RuntimeError("DefaultCPUAllocator: not enough memory")
        return [[1, 0] if "revenue" in text or "sales" in text else [0, 1] for text in texts]

    encode_document = encode_query
