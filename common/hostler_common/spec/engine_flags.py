"""What each engine's flags mean to Hostler, and their spellings. A flag that is not here is passed on."""

from collections.abc import Sequence

from hostler_common.spec.flags import Flags, Meaning, Syntax

# KoboldCpp takes these too.
_GGUF_DEVICES = (
    "--device -dev, --split-mode -sm --splitmode, --main-gpu -mg --maingpu, --tensor-split -ts, "
    "--n-gpu-layers -ngl --gpu-layers --gpulayers, --override-tensor -ot --overridetensors"
)
LLAMA_CPP = Syntax(
    r"llama-server(\.exe)?|llama\.cpp:\S+",
    {
        Meaning.MODEL: "--model -m, --model-url -mu",
        Meaning.PROJECTOR: "--mmproj -mm, --mmproj-url -mmu",
        Meaning.DRAFT: "--model-draft -md --spec-draft-model",
        Meaning.CHAT_TEMPLATE: "--chat-template-file",
        Meaning.HUB_MODEL: "--hf-repo -hf -hfr",
        Meaning.HUB_FILE: "--hf-file -hff",
        Meaning.OTHER_SOURCE: "--docker-repo -dr, --hf-repo-draft -hfd -hfrd --spec-draft-hf, --models-dir, "
        "--models-preset",
        Meaning.CONTEXT: "--ctx-size -c",
        Meaning.SLOTS: "--parallel -np --n-parallel",
        Meaning.NAME: "--alias -a",
        Meaning.KEY: "--api-key, --api-key-file",
        Meaning.ADDRESS: "--host, --port",
        Meaning.LISTENER: "--api-prefix, --ssl-key-file, --ssl-cert-file, --reuse-port, --connect, "
        "--connect-code",
        Meaning.OTHER: f"{_GGUF_DEVICES}, --batch-size -b --batch, --ubatch-size -ub --ubatch, "
        "--cache-type-k -ctk, --cache-type-v -ctv, --flash-attn -fa, --no-kv-offload -nkvo, "
        "--cpu-moe -cmoe, --n-cpu-moe -ncmoe, --kv-unified -kvu, --no-kv-unified -no-kvu, "
        "--device-draft -devd --spec-draft-device, "
        "--override-tensor-draft -otd --spec-draft-override-tensor, "
        "--cache-type-k-draft -ctkd --spec-draft-type-k, --cache-type-v-draft -ctvd --spec-draft-type-v, "
        "--cpu-moe-draft -cmoed --spec-draft-cpu-moe, --n-cpu-moe-draft -ncmoed --spec-draft-n-cpu-moe, "
        "--n-gpu-layers-draft -ngld --gpu-layers-draft --spec-draft-ngl, --mmproj-device -mmdev, "
        "--no-mmproj --no-mmproj-auto, --embeddings --embedding, --reranking --rerank, --seed -s, "
        "--temperature --temp, --typical-p --typical, --top-n-sigma --top-nsigma, --logit-bias -l, "
        "--n-predict -n --predict, --json-schema -j, --json-schema-file -jf, --reasoning -rea, "
        "--reasoning-format LLAMA_ARG_THINK, --reasoning-budget LLAMA_ARG_THINK_BUDGET, "
        "--reverse-prompt -r, --special -sp, --cache-ram -cram, --slot-prompt-similarity -sps",
    },
    uses_argparse=False,
    variable_prefix="LLAMA_ARG_",
)
KOBOLDCPP = Syntax(
    r"koboldcpp[\w.-]*",
    {
        Meaning.MODEL: "--model -m --model-param",
        Meaning.EMBEDDER: "--embeddingsmodel",
        Meaning.PROJECTOR: "--mmproj",
        Meaning.DRAFT: "--draftmodel -md --model-draft",
        Meaning.CHAT_TEMPLATE: "--jinjatemplate --chat-template-file",
        Meaning.OTHER_SOURCE: "--config, --baseconfig",
        Meaning.CONTEXT: "--contextsize -c --ctx-size",
        Meaning.SLOTS: "--parallelrequests",
        Meaning.NAME: "--hordemodelname",
        Meaning.KEY: "--password, --adminpassword",
        Meaning.ADDRESS: "--host, --port --port-param",
        Meaning.LISTENER: "--ssl, --remotetunnel, --launch, --admin, --routermode, --hordekey, --hordeconfig",
        Meaning.OTHER: f"{_GGUF_DEVICES}, --batchsize -b --batch-size --blasbatchsize, --jinja, "
        "--usecuda --usecublas --usehipblas, --moecpu -ncmoe --n-cpu-moe, --lowvram -nkvo --no-kv-offload",
    },
    listens_everywhere=True,
)
_TLS = "--ssl-keyfile, --ssl-certfile, --ssl-ca-certs"
VLLM = Syntax(
    r"vllm(\.entrypoints\S*|-openai\S*)?",
    {
        Meaning.MODEL: "--model",
        Meaning.CONTEXT: "--max-model-len",
        Meaning.SLOTS: "--max-num-seqs",
        Meaning.PARALLELISM: "--tensor-parallel-size -tp, --pipeline-parallel-size -pp, "
        "--data-parallel-size -dp, --prefill-context-parallel-size -pcp",
        Meaning.HOSTS: "--nnodes -n",
        Meaning.MEMORY_FRACTION: "--gpu-memory-utilization",
        Meaning.DEVICE_NUMBERS: "--device-ids",
        Meaning.NAME: "--served-model-name",
        Meaning.KEY: "--api-key",
        Meaning.ADDRESS: "--host, --port",
        Meaning.LISTENER: f"{_TLS}, --uds, --root-path, --grpc, --grpc-port, --headless",
        Meaning.CONFIG: "--config",
        Meaning.OTHER: "--quantization -q, --speculative-config -sc, --kv-cache-memory-bytes, "
        "--kv-cache-dtype, --load-format, --trust-remote-code",
    },
    usual_fraction=0.92,
    listens_everywhere=True,
)
SGLANG = Syntax(
    r"sglang(\.launch_server|:\S+)?",
    {
        Meaning.MODEL: "--model-path --model",
        Meaning.CONTEXT: "--context-length",
        Meaning.SLOTS: "--max-running-requests",
        Meaning.PARALLELISM: "--tp-size --tensor-parallel-size, --pp-size --pipeline-parallel-size, "
        "--dp-size --data-parallel-size",
        Meaning.HOSTS: "--nnodes",
        Meaning.MEMORY_FRACTION: "--mem-fraction-static",
        Meaning.DEVICE_NUMBERS: "--base-gpu-id, --gpu-id-step",
        Meaning.NAME: "--served-model-name",
        Meaning.KEY: "--api-key",
        Meaning.ADDRESS: "--host, --port",
        Meaning.LISTENER: f"{_TLS}, --fastapi-root-path, --grpc-mode",
        Meaning.CONFIG: "--config",
        Meaning.OTHER: "--speculative-draft-model-path --speculative-draft-model, --kv-cache-dtype, "
        "--load-format, --trust-remote-code",
    },
    usual_fraction=0.88,
    fraction_of_use=0.88,  # The rest is for activations and captured graphs.
)
_UNKNOWN_PROGRAM = Syntax(
    "",
    # Most servers that take one of these have copied it from an engine above, with its meaning.
    {
        Meaning.CONTEXT: "--ctx-size, --max-model-len, --context-length, --contextsize",
        Meaning.SLOTS: "--max-num-seqs, --max-running-requests",
        Meaning.PARALLELISM: "--tensor-parallel-size --tp-size, --pipeline-parallel-size",
        Meaning.MEMORY_FRACTION: "--gpu-memory-utilization",
        Meaning.NAME: "--served-model-name",
    },
    uses_argparse=False,
    variable_prefix="LLAMA_ARG_",
)
_BY_ENGINE = {"llama.cpp": LLAMA_CPP, "koboldcpp": KOBOLDCPP, "vllm": VLLM, "sglang": SGLANG}
_DRAFT_TYPES = "draft-"


def is_started_by_hostler(engine: str) -> bool:
    """Returns whether Hostler writes the engine's command line, and so may take flags out of `args`."""
    return engine in _BY_ENGINE


def syntax_of(engine: str) -> Syntax:
    """Returns the syntax of an engine that Hostler starts."""
    return _BY_ENGINE[engine]


def find_syntax(engine: str, args: Sequence[str]) -> tuple[Syntax, int]:
    """Returns the syntax of a model's arguments, and the place after the program's name, if they have one."""
    if engine in _BY_ENGINE:
        syntax = _BY_ENGINE[engine]
        # A pasted line may begin with `llama-server`, or with `python -m vllm.entrypoints...`.
        place = 2 if "-m" in args[1:2] and "python" in args[0] else 0
        return syntax, place + 1 if any(map(syntax.is_program, args[place : place + 1])) else 0
    found = (
        (syntax, place + 1)
        for place, word in enumerate(args)
        for syntax in _BY_ENGINE.values()
        if syntax.is_program(word)
    )
    return next(found, (_UNKNOWN_PROGRAM, 0))


def draft_type(flags: Flags) -> str:
    """Returns the kind of draft model that the flags ask for, such as "mtp", or "" if there is none."""
    types = ",".join(flags.values("--spec-type")).split(",")
    return next((each.removeprefix(_DRAFT_TYPES) for each in types if each.startswith(_DRAFT_TYPES)), "")


def loads_mistral_format(flags: Flags) -> bool:
    return "mistral" in (flags.value("--load-format"), flags.value("--config-format"))


def trusts_remote_code(flags: Flags) -> bool:
    return flags.has("--trust-remote-code")


def wants_no_projector(flags: Flags) -> bool:
    return flags.has("--no-mmproj")


def stays_on_cpu(flags: Flags) -> bool:
    return flags.value("--device") in ("none", "cpu") or flags.has("--usecpu")


def uses_one_device(flags: Flags) -> bool:
    return flags.value("--split-mode") == "none"


def shares_gpus_between_replicas(flags: Flags) -> bool:
    """Returns whether SGLang's data parallelism divides its tensor-parallel GPUs, and so adds none."""
    return flags.has("--enable-dp-attention")
