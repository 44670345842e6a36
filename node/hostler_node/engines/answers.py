"""Decides which flags can change a model's answers by more than hosts differ in rounding. No I/O."""

import re
from collections.abc import Iterable

from hostler_common.spec.flags import Flag, Meaning

# Each pattern finds a part of a flag's name, in any of the engines.
_NEUTRAL_KINDS = {
    "processors": r"thread|cpu|gpu|cuda|vulkan|device|numa|prio|poll|mmq|avx|failsafe|rpc",
    "placement": r"offload|split|tensor|lowvram|no-host|fit\b|autofit|memory|-mem\b|swap|sleep",
    "loading": r"mmap|mlock|lazy|direct-?io|load-mode|repack|warmup|download|offline|hf-token|safetensors"
    r"|trust-remote-code|use-tqdm",
    "kernels": r"flash|(?<!sampling-)backend|eager|graph|compil|optimization|\bgc\b",
    "batching": r"batch|slot|multiuser|schedul|prefill(?!-assistant)|chunk|max-num|max-total|max-queued"
    r"|max-(loaded-)?loras|stream-interval",
    "caching": r"cache(?!-d?type)|caching|checkpoint|kv-unified|swa-full|noswa|useswa|block|page|defrag"
    r"|eviction|kv-(events|transfer)",
    "drafting": r"draft|spec(ulative)?\b|lookup",
    "parallelism": r"parallel|distributed|dist-init|worker|nnodes|node-rank|master|all-?reduce|all2all|nccl"
    r"|\b(dp|dbo|dcp|ep|eplb)\b|-(tp|cp)\b|expert-(placement|distribution)|shared-experts|deepep"
    r"|disaggregation|fault-tolerance",
    "logs": r"\blog(s|ging)?\b|verbos|debug|quiet|perf|metrics|stats|bucket|trac(es|ing)|profil",
    "the server": r"server|http|h11|sse-|-port\b|timeout|cors|allow|api-key|ui\b|docs|props|tags|--path$"
    r"|media-path|request-id|usage|tokens-details|--tools$|agent",
}
_NEUTRAL = re.compile("|".join(_NEUTRAL_KINDS.values()))
_SEEMS_NEUTRAL = re.compile(r"--dry-|truncate|per-slot|accept-threshold|spec-synth|checkpoint-restore")
# For a program that we do not know, an unknown flag is as likely to be about its host.
_CHANGES_ANSWERS = re.compile(
    r"model|template|jinja|lora|adapter|override|pool|mmproj|control-vector|token(izer)?s?$|rope|yarn|quant"
    r"|dtype|cache-type|reason|think|parser|grammar|schema|sampl|temp(erature)?$|top-|min-p|penalty|seed|prompt"
    r"|predict|revision|embed|rerank|runner|convert|generation|logit"
)
_FILES = (Meaning.MODEL, Meaning.EMBEDDER, Meaning.PROJECTOR, Meaning.CHAT_TEMPLATE)
_SOURCES = (Meaning.HUB_MODEL, Meaning.HUB_FILE, Meaning.CONTEXT)
_DEFAULTS = {("--cache-type-k", "f16"), ("--cache-type-v", "f16"), ("--kv-cache-dtype", "auto")}


def of_known_engine(flags: Iterable[Flag]) -> list[Flag]:
    """An unknown flag counts, since a needless split shows in status and a wrong match shows nowhere."""
    return [flag for flag in flags if flag.meaning in (*_FILES, *_SOURCES) or _may_count(flag)]


def of_command(flags: Iterable[Flag]) -> list[Flag]:
    return [
        flag._replace(name="--model") if not flag.name else flag
        for flag in flags
        if flag.meaning in (*_FILES, *_SOURCES)
        or (not flag.name and flag.value == "serve")
        or (_may_count(flag) and _CHANGES_ANSWERS.search(flag.name))
    ]


def _may_count(flag: Flag) -> bool:
    """Each short flag that changes answers has a long name in its engine's table."""
    is_plain = flag.meaning is Meaning.OTHER and flag.name.startswith("--")
    is_neutral = _NEUTRAL.search(flag.name) and not _SEEMS_NEUTRAL.search(flag.name)
    return is_plain and not is_neutral and (flag.name, flag.value) not in _DEFAULTS
