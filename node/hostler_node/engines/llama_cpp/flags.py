"""Translates a model's settings to llama-server's flags. No I/O."""

from collections.abc import Iterator
from dataclasses import replace

from hostler_common.spec import engine_flags
from hostler_common.spec.flags import Flags
from hostler_common.spec.gguf import Header, Purpose
from hostler_common.spec.model_spec import EngineSpec, is_url
from hostler_node.engines.gguf.options import GgufOptions

MAX_EMBEDDING_CONTEXT = 8192  # unless the model's file sets one, as memory grows with its square


def server_flags(spec: EngineSpec, help_text: str, embedder: Header | None) -> list[list[str]]:
    """Returns the flags of each of a model's processes. `embedder` is the embedder's header, if known."""
    if "--parallel" in spec.args:
        spec = replace(spec, slots=0)
    commands = [chat_flags(spec, help_text)] if spec.weights.model else []
    if spec.weights.embedder:
        commands.append(embedding_flags(spec, embedder))
    if spec.slots > 1 and "--kv-unified" in help_text:
        commands[0].append("--kv-unified")  # or each slot would get only its part of the context
    return commands


def chat_flags(spec: EngineSpec, help_text: str) -> list[str]:
    """`help_text` is the server's `--help`, as builds disagree on some spellings."""
    groups = (_weights(spec), _compute(spec), _gpu(spec.options), _memory(spec.options, help_text))
    return [str(part) for group in groups for flag in group for part in flag]


def draft_type_flags(draft: Header | None, given: Flags, help_text: str) -> list[str]:
    """Names the draft model's type, without which newer builds load it and never use it."""
    kind = f"draft-{(draft and draft.draft_type) or 'simple'}"
    is_chosen = engine_flags.draft_type(given) or given.value("--spec-type") == "none"
    return ["--spec-type", kind] if kind in help_text and not is_chosen else []


def embedding_flags(spec: EngineSpec, header: Header | None) -> list[str]:
    options: GgufOptions = spec.options
    reranks = header is not None and header.purpose is Purpose.RERANK and not spec.weights.model
    flags = [*_source("--model", spec.weights.embedder), "--reranking" if reranks else "--embeddings"]
    if not (reranks or is_url(spec.weights.embedder) or (header and header.declares_pooling)):
        flags += ["--pooling", "mean"]
    if options.threads > 0:
        flags += ["--threads", str(options.threads)]
    if spec.slots > 0 and not spec.weights.model:
        flags += ["--parallel", str(spec.slots)]
    trained = min(header.number("context_length"), MAX_EMBEDDING_CONTEXT) if header else 0
    if header and header.pools_last_token:
        trained = 0  # the server can feed such a model a long input in pieces
    asked = options.embeddingsmaxctx or (0 if spec.weights.model else spec.context)
    # An input must fit in one physical batch, whose default is only 512 tokens.
    if tokens := asked if asked > 0 else trained:
        flags += ["--ctx-size", str(tokens), "--batch-size", str(tokens), "--ubatch-size", str(tokens)]
    beside_chat_on_cpu = bool(spec.weights.model) and not options.embeddingsgpu
    on_cpu = options.model_copy(update={"usecpu": options.usecpu or beside_chat_on_cpu})
    return flags + [str(part) for flag in _gpu(on_cpu) for part in flag]


_Pairs = Iterator[tuple[object, ...]]


def _source(flag: str, location: str) -> tuple[str, str]:
    if not is_url(location):
        return flag, location
    # KoboldCpp accepts the address of a Hugging Face page; llama-server needs that of the file.
    is_page = location.startswith("https://huggingface.co/")
    return f"{flag}-url", location.replace("/blob/", "/resolve/", 1) if is_page else location


def _positive(values: dict[str, int]) -> _Pairs:
    return ((flag, value) for flag, value in values.items() if value > 0)


def _weights(spec: EngineSpec) -> _Pairs:
    options: GgufOptions = spec.options
    yield _source("--model", spec.weights.model)
    if spec.weights.projector:
        yield _source("--mmproj", spec.weights.projector)
        if options.mmprojcpu:
            yield ("--no-mmproj-offload",)
        yield from _positive(
            {"--image-min-tokens": options.visionmintokens, "--image-max-tokens": options.visionmaxtokens}
        )
    if spec.weights.draft:  # its other keys are saved even without one
        yield "--model-draft", spec.weights.draft
        yield from _positive({"--spec-draft-n-max": options.draftamount})
        if options.draftgpulayers is not None:
            yield "--n-gpu-layers-draft", options.draftgpulayers
    if spec.weights.adapters and spec.weights.adapter_scale == 1:
        yield "--lora", ",".join(spec.weights.adapters)
    elif spec.weights.adapters:
        yield (
            "--lora-scaled",
            ",".join(f"{adapter}:{spec.weights.adapter_scale:g}" for adapter in spec.weights.adapters),
        )
    if spec.weights.chat_template:
        yield "--chat-template-file", spec.weights.chat_template


def _compute(spec: EngineSpec) -> _Pairs:
    options: GgufOptions = spec.options
    yield from _positive(
        {
            "--ctx-size": spec.context,
            "--threads": options.threads,
            "--threads-batch": options.blasthreads,
            "--batch-size": options.batchsize,
            "--ubatch-size": options.ubatchsize,
            "--parallel": spec.slots,
            "--n-cpu-moe": options.moecpu,
        }
    )
    flash = options.flashattention if options.noflashattention is None else not options.noflashattention
    if flash is not None:
        yield "--flash-attn", "on" if flash else "off"
    if options.quantkv:
        yield "--cache-type-k", options.quantkv
        # llama-server refuses a quantized V cache without flash attention. KoboldCpp does as here.
        if flash is not False or options.quantkv in {"f16", "bf16", "f32"}:
            yield "--cache-type-v", options.quantkv
    if options.noswa or (options.noswa is None and options.useswa is False):
        yield ("--swa-full",)
    if options.overridetensors:
        yield "--override-tensor", options.overridetensors


def _gpu(options: GgufOptions) -> _Pairs:
    if options.usecpu:
        yield "--device", "none", "--n-gpu-layers", 0
        return
    words = options.usecuda or []
    if options.gpulayers is not None:
        yield "--n-gpu-layers", options.gpulayers
    if options.device:
        yield "--device", options.device
    if options.tensor_split:
        yield "--tensor-split", ",".join(f"{part:g}" for part in options.tensor_split)
    if options.maingpu >= 0:
        yield "--main-gpu", options.maingpu
    if mode := "row" if "rowsplit" in words else options.splitmode:
        yield "--split-mode", mode
    if options.lowvram or "lowvram" in words:
        yield ("--no-kv-offload",)


def _memory(options: GgufOptions, help_text: str) -> _Pairs:
    if "--load-mode" in help_text:
        modes = [mode for mode, on in (("mmap", options.usemmap), ("mlock", options.usemlock)) if on]
        if options.usedirectio:
            yield "--load-mode", "dio"
        elif modes or options.usemmap is False:
            yield "--load-mode", "+".join(modes) or "none"
        return
    wanted = {
        "--no-mmap": options.usemmap is False,
        "--mlock": options.usemlock,
        "--direct-io": options.usedirectio,
    }
    yield from ((flag,) for flag, on in wanted.items() if on and flag in help_text)
