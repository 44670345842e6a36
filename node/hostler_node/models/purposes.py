"""Decides whether a model generates, embeds or reranks, from its settings and its headers. No I/O."""

from collections.abc import Sequence
from dataclasses import replace

from hostler_node.models.gguf import Header, Purpose
from hostler_node.models.kcpps import EngineSettings, Kcpps

Serves = dict[Purpose, bool]  # what is left out is for the backend to say

_ON_VECTORS = (Purpose.EMBEDDING, Purpose.RERANK)
_EMBEDS = {"--embedding", "--embeddings", "LLAMA_ARG_EMBEDDINGS"}
_RERANKS = {"--rerank", "--reranking", "LLAMA_ARG_RERANKING", "rank"}  # the last is a value of --pooling


def is_misfiled(source: Kcpps, header: Header | None) -> bool:
    """Whether the text model that it names is an embedder or a reranker.

    A `.kcpps` says which it means, so it is overruled only where generating could never have worked.
    """
    if header is None or header.purpose not in _ON_VECTORS or source.settings.embeddingsmodel:
        return False
    is_served_as_it_is = not (_EMBEDS | _RERANKS).isdisjoint(source.settings.router_extra_args)
    return bool(source.key_names) or (header.is_encoder and not is_served_as_it_is)


def as_embedder(source: Kcpps) -> Kcpps:
    moved = {"model_param": "", "embeddingsmodel": source.settings.model_param, "embeddingsgpu": True}
    raw = {key: value for key, value in source.raw.items() if key != "model"}
    return replace(source, settings=source.settings.model_copy(update=moved), raw=raw | moved)


def served_by_kobold(settings: EngineSettings) -> Serves:
    return {
        Purpose.COMPLETION: bool(settings.model_param),
        Purpose.EMBEDDING: bool(settings.embeddingsmodel),
    }


def served_by_llama(settings: EngineSettings, header: Header | None, arguments: Sequence[str]) -> Serves:
    """`header` is that of its first process's weights, and `arguments` has its variables' names too."""
    purpose = header.purpose if header else None
    reranks = not _RERANKS.isdisjoint(arguments)
    reranks |= purpose is Purpose.RERANK and not settings.model_param
    embeds = not _EMBEDS.isdisjoint(arguments)
    embeds |= bool(settings.embeddingsmodel) and (bool(settings.model_param) or purpose is not Purpose.RERANK)
    serves = {Purpose.EMBEDDING: embeds}
    if settings.model_param or purpose is not Purpose.COMPLETION:  # a chat model that embeds can chat too
        serves[Purpose.COMPLETION] = bool(settings.model_param) and not _cannot_generate(header)
    if reranks or header:
        serves[Purpose.RERANK] = reranks
    return serves


def served_by_a_server(header: Header | None) -> Serves:
    if header is not None and _cannot_generate(header):
        return {Purpose.COMPLETION: False, header.purpose: True}
    return {Purpose.COMPLETION: True}


def _cannot_generate(header: Header | None) -> bool:
    return header is not None and header.purpose in _ON_VECTORS and header.is_encoder
