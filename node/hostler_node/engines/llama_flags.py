"""Translates a model's settings to llama-server's flags. No I/O."""

from collections.abc import Iterator

from hostler_node.models.gguf import Header, Purpose
from hostler_node.models.kcpps import EngineSettings, is_url

MAX_EMBEDDING_CONTEXT = 8192  # unless the model's file sets one, as memory grows with its square


def server_flags(settings: EngineSettings, help_text: str, embedder: Header | None) -> list[list[str]]:
    """For each of a model's processes. `embedder` is the header of `embeddingsmodel`, if it can be read."""
    commands = [chat_flags(settings, help_text)] if settings.model_param else []
    if settings.embeddingsmodel:
        commands.append(embedding_flags(settings, embedder))
    if settings.parallelrequests > 1 and "--kv-unified" in help_text:
        commands[0].append("--kv-unified")  # or each slot would get only its part of the context
    return commands


def chat_flags(settings: EngineSettings, help_text: str) -> list[str]:
    """`help_text` is the server's `--help`, as builds disagree on some spellings."""
    groups = (_weights(settings), _compute(settings), _gpu(settings), _memory(settings, help_text))
    return [str(part) for group in groups for flag in group for part in flag]


def embedding_flags(settings: EngineSettings, header: Header | None) -> list[str]:
    reranks = header is not None and header.purpose is Purpose.RERANK and not settings.model_param
    flags = [*_source("--model", settings.embeddingsmodel), "--reranking" if reranks else "--embeddings"]
    if not (reranks or is_url(settings.embeddingsmodel) or (header and header.declares_pooling)):
        flags += ["--pooling", "mean"]
    if settings.threads > 0:
        flags += ["--threads", str(settings.threads)]
    if settings.parallelrequests > 0 and not settings.model_param:
        flags += ["--parallel", str(settings.parallelrequests)]
    trained = min(header.number("context_length"), MAX_EMBEDDING_CONTEXT) if header else 0
    if header and header.pools_last_token:
        trained = 0  # the server can feed such a model a long input in pieces
    asked = settings.embeddingsmaxctx or (0 if settings.model_param else settings.contextsize)
    # An input must fit in one physical batch, whose default is only 512 tokens.
    if tokens := asked if asked > 0 else trained:
        flags += ["--ctx-size", str(tokens), "--batch-size", str(tokens), "--ubatch-size", str(tokens)]
    beside_chat_on_cpu = bool(settings.model_param) and not settings.embeddingsgpu
    on_cpu = settings.model_copy(update={"usecpu": settings.usecpu or beside_chat_on_cpu})
    return flags + [str(part) for flag in _gpu(on_cpu) for part in flag]


Flags = Iterator[tuple[object, ...]]


def _source(flag: str, location: str) -> tuple[str, str]:
    if not is_url(location):
        return flag, location
    # KoboldCpp accepts the address of a Hugging Face page; llama-server needs that of the file.
    is_page = location.startswith("https://huggingface.co/")
    return f"{flag}-url", location.replace("/blob/", "/resolve/", 1) if is_page else location


def _positive(values: dict[str, int]) -> Flags:
    return ((flag, value) for flag, value in values.items() if value > 0)


def _weights(settings: EngineSettings) -> Flags:
    yield _source("--model", settings.model_param)
    if settings.mmproj:
        yield _source("--mmproj", settings.mmproj)
        if settings.mmprojcpu:
            yield ("--no-mmproj-offload",)
        yield from _positive(
            {"--image-min-tokens": settings.visionmintokens, "--image-max-tokens": settings.visionmaxtokens}
        )
    if settings.draftmodel:  # its other keys are saved even without one
        yield "--model-draft", settings.draftmodel
        yield from _positive({"--spec-draft-n-max": settings.draftamount})
        if settings.draftgpulayers is not None:
            yield "--n-gpu-layers-draft", settings.draftgpulayers
    if settings.lora and settings.loramult == 1:
        yield "--lora", ",".join(settings.lora)
    elif settings.lora:
        yield "--lora-scaled", ",".join(f"{adapter}:{settings.loramult:g}" for adapter in settings.lora)
    if settings.jinjatemplate:
        yield "--chat-template-file", settings.jinjatemplate


def _compute(settings: EngineSettings) -> Flags:
    yield from _positive(
        {
            "--ctx-size": settings.contextsize,
            "--threads": settings.threads,
            "--threads-batch": settings.blasthreads,
            "--batch-size": settings.batchsize,
            "--ubatch-size": settings.ubatchsize,
            "--parallel": settings.parallelrequests,
            "--n-cpu-moe": settings.moecpu,
        }
    )
    flash = settings.flashattention if settings.noflashattention is None else not settings.noflashattention
    if flash is not None:
        yield "--flash-attn", "on" if flash else "off"
    if settings.quantkv:
        yield "--cache-type-k", settings.quantkv
        # llama-server refuses a quantized V cache without flash attention. KoboldCpp does as here.
        if flash is not False or settings.quantkv in {"f16", "bf16", "f32"}:
            yield "--cache-type-v", settings.quantkv
    if settings.noswa or (settings.noswa is None and settings.useswa is False):
        yield ("--swa-full",)
    if settings.overridetensors:
        yield "--override-tensor", settings.overridetensors


def _gpu(settings: EngineSettings) -> Flags:
    if settings.usecpu:
        yield "--device", "none", "--n-gpu-layers", 0
        return
    words = settings.usecuda or []
    if settings.gpulayers is not None:
        yield "--n-gpu-layers", settings.gpulayers
    if settings.device:
        yield "--device", settings.device
    if settings.tensor_split:
        yield "--tensor-split", ",".join(f"{part:g}" for part in settings.tensor_split)
    if settings.maingpu >= 0:
        yield "--main-gpu", settings.maingpu
    if mode := "row" if "rowsplit" in words else settings.splitmode:
        yield "--split-mode", mode
    if settings.lowvram or "lowvram" in words:
        yield ("--no-kv-offload",)


def _memory(settings: EngineSettings, help_text: str) -> Flags:
    if "--load-mode" in help_text:
        modes = [mode for mode, on in (("mmap", settings.usemmap), ("mlock", settings.usemlock)) if on]
        if settings.usedirectio:
            yield "--load-mode", "dio"
        elif modes or settings.usemmap is False:
            yield "--load-mode", "+".join(modes) or "none"
        return
    wanted = {
        "--no-mmap": settings.usemmap is False,
        "--mlock": settings.usemlock,
        "--direct-io": settings.usedirectio,
    }
    yield from ((flag,) for flag, on in wanted.items() if on and flag in help_text)
