"""Decides which flags can change a model's answers by more than hosts differ in rounding. No I/O."""

import re
from collections.abc import Iterable

from hostler_common.spec.flags import Flag, Meaning

# These are about speed, memory, devices, logs and the server. Drafting keeps a model's answers as they are.
_NEUTRAL = re.compile(
    r"thread|cpu|gpu|cuda|vulkan|device|numa|prio|poll|batch|flash|offload|repack|no-host|rpc|mmap|mlock|lazy"
    r"|direct-?io|load-mode|split|tensor|lowvram|mmq|avx|failsafe|fit\b|autofit|warmup|parallel|swa-full|noswa"
    r"|useswa|multiuser|draft|spec(ulative)?\b|lookup|checkpoint|kv-unified|slot|cache(?!-d?type)|caching"
    r"|\blog(s|ging)?\b|verbos|debug|quiet|perf|metrics|stats|trac(es|ing)|profil|props|tags|offline|timeout"
    r"|sleep|cors|allow|ui\b|--path$|media-path|hf-token|download|(?<!sampling-)backend|eager|graph"
    r"|compil|optimization|schedul|prefill(?!-assistant)|chunk|block|page|all-?reduce|all2all|nccl|distributed"
    r"|worker|nnodes|node-rank|master|\b(dp|dbo|dcp|ep|eplb)\b|swap|max-num|max-total|stream-interval|http|h11"
    r"|sse-|server|docs|request-id|usage|tokens-details|trust-remote-code|use-tqdm|safetensors|api-key|--tools$"
    r"|defrag|memory|-mem\b|-port\b|bucket|disaggregation|dist-init|-(tp|cp)\b|max-(loaded-)?loras|max-queued|agent"
    r"|kv-(events|transfer)|expert-(placement|distribution)|shared-experts|deepep|fault-tolerance|eviction|\bgc\b"
)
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
