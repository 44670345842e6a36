"""Embedders: functions that turn texts into vectors, for matching by meaning."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from math import dist, hypot
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from mcp_tool_router._extras import import_extra
from mcp_tool_router._onnx_models import load_encoder

DEFAULT_MODEL = "snowflake/snowflake-arctic-embed-s"  # of fastembed_embedder
DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
CATALOG_THREADS = 4
SAVED_AT_ONCE = 256
SAME_MODEL_DISTANCE = 0.05  # It is a share of the vector's length, and a GPU's rounding stays below it.
SIGNATURE_TEXT = (
    "Where is my parcel, and what will the weather be tomorrow?"  # Its vector tells models apart.
)

# So that one name serves both embedders. These copies have the int8 weights.
_ONNX_COPIES = {
    DEFAULT_SENTENCE_MODEL: DEFAULT_ONNX_MODEL,
    "all-MiniLM-L6-v2": DEFAULT_ONNX_MODEL,
}

_RETRIEVAL_PROMPT = "Represent this sentence for searching relevant passages: "
# By a part of the model's name, for models whose files may not carry their own prompts.
_PROMPTS = {
    "e5-small": ("query: ", "passage: "),
    "e5-base": ("query: ", "passage: "),
    "e5-large": ("query: ", "passage: "),
    "qwen3-embedding": ("Instruct: Given a request, retrieve the tools that can carry it out\nQuery:", ""),
    "embeddinggemma": ("task: search result | query: ", "title: none | text: "),
    "nomic-embed-text": ("search_query: ", "search_document: "),
    "arctic-embed-m-v2": ("query: ", ""),
    "arctic-embed-l-v2": ("query: ", ""),
    **dict.fromkeys(
        ("arctic-embed", "bge-small-en", "bge-base-en", "bge-large-en", "mxbai-embed-large"),
        (_RETRIEVAL_PROMPT, ""),
    ),
}


class Embedder(Protocol):
    def __call__(self, texts: Sequence[str], *, query: bool) -> Any:
        """Returns one vector for each text. `query` is true for questions, and false for tools."""


def sentence_transformers_embedder(model: str = DEFAULT_SENTENCE_MODEL, **options: Any) -> Embedder:
    """`model` is a name on the Hugging Face hub, or a folder. Options go to SentenceTransformer.

    It runs on the CPU unless `device` says otherwise, which leaves the GPUs to the LLMs.
    """
    library = import_extra("sentence_transformers", "semantic")
    with _loading(model):
        encoder = library.SentenceTransformer(model, **{"device": "cpu", **options})
    has_prompts = any(encoder.prompts.values())
    lock = threading.Lock()  # its tokenizer fails when two threads use it at once

    def embed(texts: Sequence[str], *, query: bool) -> Any:
        encode = encoder.encode_query if query else encoder.encode_document
        with lock:
            return encode(
                list(texts) if has_prompts else with_prompts(model, texts, query), show_progress_bar=False
            )

    return embed


def fastembed_embedder(model: str = DEFAULT_MODEL, **options: Any) -> Embedder:
    """Runs an ONNX model, with no PyTorch. Options go to fastembed's TextEmbedding."""
    library = _import_fastembed("fastembed")
    with _loading(model):
        encoder = library.TextEmbedding(model_name=model, **options)

    def embed(texts: Sequence[str], *, query: bool) -> Any:
        encode = encoder.query_embed if query else encoder.passage_embed
        return list(encode(with_prompts(model, texts, query)))

    return embed


def onnx_embedder(model: str = DEFAULT_ONNX_MODEL, **options: Any) -> Embedder:
    """Runs int8 MiniLM on the CPU, with no PyTorch. Options go to fastembed's TextEmbedding.

    `model` may also be one that fastembed lists, or a hub name or folder that has a `tokenizer.json` and
    an `onnx/model_quantized.onnx` or `onnx/model.onnx`, whose tokens are averaged.
    """
    library = _import_fastembed("onnx")
    with _loading(model):
        encoder = load_encoder(library, _ONNX_COPIES.get(model, model), options)

    def embed_one(text: str) -> Any:
        """Embeds one text alone, as a batch shares its int8 scales, and its texts would sway each other."""
        return next(iter(encoder.embed([text])))

    def embed(texts: Sequence[str], *, query: bool) -> Any:
        prompted = with_prompts(model, texts, query)
        if query:
            return list(map(embed_one, prompted))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, CATALOG_THREADS)) as pool:
            return list(pool.map(embed_one, prompted))

    return embed


NAMES = ("sentence-transformers", "onnx")


def named_embedder(name: str | None, model: str | None = None) -> Embedder:
    """Returns the embedder for one of NAMES.

    With none, it is sentence-transformers, unless only the `onnx` extra is there.
    """
    if name == "onnx" or (not name and not find_spec("sentence_transformers") and find_spec("fastembed")):
        return onnx_embedder(model or DEFAULT_ONNX_MODEL)
    return sentence_transformers_embedder(model or DEFAULT_SENTENCE_MODEL)


def cached_embedder(embed: Embedder, capacity: int = 120_000, *, questions: bool = False) -> Embedder:
    """Remembers the vectors of recent tools (or of questions), so that only new texts are embedded."""
    recent: OrderedDict[str, Any] = OrderedDict()
    lock = threading.Lock()

    def cached(texts: Sequence[str], *, query: bool) -> Any:
        if query != questions:
            return embed(texts, query=query)
        with lock:
            found = {text: recent[text] for text in texts if text in recent}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            found |= _by_text(missing, embed(missing, query=query))
        with lock:
            for text, vector in found.items():
                recent[text] = vector
                recent.move_to_end(text)
            while len(recent) > capacity:
                recent.popitem(last=False)
        return [found[text] for text in texts]

    return cached


def stored_embedder(embed: Embedder, file: str | PathLike[str]) -> Embedder:
    """Keeps the vectors of tools, and of no question, in a file. The next start embeds only new texts."""
    import numpy as np

    from mcp_tool_router._stored_vectors import StoredVectors

    def embedded(texts: Sequence[str]) -> dict[str, Any]:
        vectors = _by_text(texts, embed(texts, query=False))
        return {text: np.asarray(vector, np.float32) for text, vector in vectors.items()}

    @cache
    def store() -> StoredVectors:
        return StoredVectors(Path(file).expanduser(), embedded([SIGNATURE_TEXT])[SIGNATURE_TEXT])

    def stored(texts: Sequence[str], *, query: bool) -> Any:
        if query:
            return embed(texts, query=True)
        found = store().read(texts)
        missing = [text for text in dict.fromkeys(texts) if text not in found]
        for start in range(0, len(missing), SAVED_AT_ONCE):
            store().write(new := embedded(missing[start : start + SAVED_AT_ONCE]))
            found |= new
        return [found[text] for text in texts]

    return stored


def is_same_model(one: Sequence[float], other: Sequence[float]) -> bool:
    """Returns whether two vectors of SIGNATURE_TEXT are so alike that their models' vectors can be mixed."""
    return len(one) == len(other) and dist(one, other) <= SAME_MODEL_DISTANCE * hypot(*one)


def _by_text(texts: Sequence[str], vectors: Any) -> dict[str, Any]:
    if len(rows := list(vectors)) != len(texts):
        raise ValueError(f"embed gave {len(rows)} vectors for {len(texts)} texts")
    return dict(zip(texts, rows, strict=True))


def _import_fastembed(extra: str) -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to its maker
    return import_extra("fastembed", extra)


def with_prompts(model: str, texts: Sequence[str], query: bool) -> list[str]:
    """Adds the prompt that a model of this name wants before a question, or before a tool."""
    prompts = next((prompts for part, prompts in _PROMPTS.items() if part in model.lower()), ("", ""))
    return [prompts[not query] + text for text in texts]


@contextmanager
def _loading(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # hubs, HTTP clients and model formats each have their own
        cause = str(error).strip().partition("\n")[0][:200]
        remedy = (
            "check its name and this host's way to the model hub, or install it in a folder and name that"
        )
        raise OSError(f"cannot load the embedding model {model} ({cause}); {remedy}") from error
