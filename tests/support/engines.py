"""The model files that run a real small model on each real engine."""

import json
import os

ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def on_vllm(provided, weights="MODEL", *args, **settings):
    """The weights are the folder of safetensors that the GGUF was made from, which lies beside it."""
    program = provided("VLLM", "vLLM's program")
    env = {"PATH": f"{program.parent}{os.pathsep}${{PATH}}", "HF_HUB_OFFLINE": "1", **ONE_THREAD}
    folder = provided(weights, "a GGUF file").with_suffix("")
    return {
        "engine": "vllm",
        "weights": str(folder),
        "env": env,
        "args": ["--enforce-eager", *args],
        **settings,
    }


def on_llama(provided, weights="MODEL", *args, **settings):
    return {"weights": str(provided(weights, "a GGUF file")), "args": ["-t", "1", *args], **settings}


def worked_example(name, a, b):
    call = {
        "id": f"call{a}",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps({"a": a, "b": b})},
    }
    return [
        {"role": "user", "content": f"Use the tool to add {a} and {b}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(a + b)},
        {"role": "assistant", "content": f"The answer is {a + b}."},
    ]
