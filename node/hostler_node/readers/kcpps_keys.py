"""Finds the keys of a `.kcpps` that do nothing. No I/O.

They are warnings and not errors: a newer KoboldCpp may know them, and such files have always been served.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hostler_common.text import fold_key

# These change a model's answers or what it serves, and llama-server is not given them.
_FOR_KOBOLD_ONLY = frozenset(
    "gendefaults genlimit moeexperts overridekv overridenativecontext nobostoken ffncpu usemtp "
    "draftgpusplit rpctargets sdmodel whispermodel ttsmodel musicllm websearch enableguidance".split()
)

# The others that KoboldCpp saves, up to 1.122.1.
_KOBOLDS = frozenset(
    "admin admindir adminpassword adminunloadtimeout agent analyze autofit autofitpadding autoswapmode "
    "autoswapthreshold baseconfig benchmark cli config debugmode defaultgenamt downloaddir exportconfig "
    "exporttemplate failsafe forceversion foreground gendefaultsoverwrite highpriority hordeconfig "
    "hordegenlen hordekey hordemaxctx hordemodelname hordeworkername host ignoremissing istemplate jinja "
    "jinja_tools jinjathink launch maxrequestsize multiplayer multiuser musicdiffusion musicembeddings "
    "musiclowvram musicvae noavx2 nocertify nofastforward nommap nommq nomodel nopipelineparallel noshift "
    "onready password pipelineparallel port port_param preloadstory prompt promptlimit quiet ratelimit "
    "reasoningeffort remotetunnel reqtimeout ropeconfig routermode rpcdevice rpchost rpcmode rpcport "
    "savedatafile showgui singleinstance skiplauncher smartcache smartcontext ssl swapadding testmemory "
    "ttsdir ttsgpu ttsmaxlen ttsthreads ttswavtokenizer unpack useclblast version visionmaxres".split()
)


# What other programs call a setting, folded.
_MEANT = {
    other: key
    for key, others in {
        "gpulayers": "ngpulayers ngl numgpu",
        "contextsize": "ctxsize nctx numctx context contextlength maxmodellen",
        "threads": "nthreads numthread",
        "batchsize": "nbatch",
        "noflashattention": "flashattn noflashattn",
        "quantkv": "cachetypek cachetypev",
        "parallelrequests": "nparallel np",
        "model_param": "weights modelpath",
        "embeddingsmodel": "embedding embeddings",
        "usemlock": "mlock",
        "jinjatemplate": "chattemplate chattemplatefile",
        "router_extra_args": "args extraargs",
        "router_env": "env",
        "router_gpus": "gpus",
        "router_memory": "memory",
        "router_ttl": "ttl keepalive",
        "router_pinned": "pinned",
        "router_share_cache": "sharecache",
        "router_system_prompt": "system systemprompt",
        "router_toolsets": "toolsets",
        "mcp_servers": "servers",
        "backend_mode": "engine backend",
    }.items()
    for other in others.split()
}
_SAMPLING = ("temperature", "temp", "topk", "topp", "minp", "repeatpenalty", "reppen", "maxtokens", "seed")
_FOR_A_SERVER = ("includetools", "excludetools", "disabledtools", "disabled")


def unused_keys(
    raw: Mapping[str, Any], read_keys: Iterable[str], *, on_kobold: bool
) -> Iterator[tuple[str, str]]:
    """Yields each key that does nothing, with a remedy. `read_keys` are those that Hostler reads."""
    known = {*read_keys, *_KOBOLDS, *_FOR_KOBOLD_ONLY}
    for key, value in raw.items():
        folded = fold_key(key)
        is_set = value not in (None, "", [], 0, -1)
        if key in _FOR_KOBOLD_ONLY and is_set and not on_kobold:
            yield (
                key,
                "is not used, as only KoboldCpp reads it; give llama-server's flag in router_extra_args",
            )
        elif key in known or key.startswith(("sd", "_", "//", "#", "$", "comment")):
            continue
        elif folded in _SAMPLING:
            default = "gendefaults" if on_kobold else "llama-server's flag in router_extra_args"
            yield key, f"is not used; send it with each request, or set a default with {default}"
        elif folded in _FOR_A_SERVER:
            yield key, "is not used here; move it into a server's definition"
        elif folded in _MEANT:
            yield key, f"is not used; did you mean {_MEANT[folded]}?"
        elif nearest := difflib.get_close_matches(key[:64], known, n=1, cutoff=0.8):
            yield key, f"is not used; did you mean {nearest[0]}?"
        else:
            yield key, "is not a key that Hostler or KoboldCpp 1.122 reads; remove it"
