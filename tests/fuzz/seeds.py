"""Valid inputs for each target, from which the fuzzer starts."""

import json
import tempfile
from pathlib import Path

from tests.support.gguf import LLAMA_8B, write_gguf
from tests.support.router import rpc_request


def _lines(*values, prefix="", end="\n"):
    return "".join(prefix + json.dumps(value) + end for value in values).encode()


def _gguf(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(Path(folder, "m.gguf"), *arguments).read_bytes()


def _chunk(delta, finish=None, **more):
    return {"model": "local", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}


_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
_USAGE = {"prompt_tokens": 7, "completion_tokens": 2}
_TIMINGS = {"cache_n": 1, "prompt_n": 6, "prompt_ms": 1.5, "predicted_n": 2, "predicted_ms": 3.0}
_STREAM = _lines(
    _chunk({"content": "é", "reasoning_content": "hm"}),
    _chunk({"tool_calls": [_CALL]}),
    _chunk({}, "stop", timings=_TIMINGS),
    {"model": "local", "choices": [], "usage": _USAGE},
    prefix="data: ",
    end="\n\n",
)
_LOGPROBS = {"content": [{"token": "a", "logprob": -0.5, "top_logprobs": [{"token": "a", "logprob": -1}]}]}
_CHOICE = {
    "message": {"content": "hi", "tool_calls": [_CALL]},
    "logprobs": _LOGPROBS,
    "finish_reason": "stop",
}
_BODY = _lines({"model": "local", "choices": [_CHOICE], "usage": _USAGE})
_OPTIONS = {"num_predict": 5, "seed": 1, "top_k": 3, "repeat_last_n": -1, "stop": ["x"], "num_ctx": 512}
_CHAT = {
    "model": "m",
    "messages": [
        {"role": "user", "content": "hi", "images": ["iVBO"]},
        {
            "role": "assistant",
            "thinking": "t",
            "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
        },
        {"role": "tool", "content": "1", "tool_name": "f"},
    ],
    "tools": [{"function": {"name": "f", "parameters": {"type": "object"}}}],
    "options": _OPTIONS,
    "think": "low",
    "format": "json",
    "keep_alive": "5m",
    "logprobs": True,
}
_GENERATE = {"prompt": "hi", "system": "s", "context": [23899], "stream": False, "options": _OPTIONS}
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}
_FOUND = [_IMAGE, {"type": "tool_reference", "tool_name": "f"}]
_MESSAGES = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: a\nb"}],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "d"}, "title": "t"}],
        },
        {"role": "system", "content": "s"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": _FOUND}]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}],
        },
    ],
    "tools": [{"name": "f", "input_schema": {}, "defer_loading": True, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "stop_sequences": ["ix"],
}
_RESPONSES = {
    "instructions": "i",
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "f", "input": "x"},
        {"type": "function_call_output", "call_id": "c", "output": "o"},
        {"type": "tool_search_output", "call_id": "e", "tools": [{"type": "function", "name": "g"}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "custom", "name": "f"}]}
    ],
    "reasoning": {"summary": "auto", "effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    "include": ["message.output_text.logprobs"],
}
_FILLED = {"content": "a", "stop": True, "stop_type": "limit", "tokens_evaluated": 1, "tokens_predicted": 1}
_VECTORS = _lines({"data": [{"embedding": [0.5, 2], "index": 0}], "usage": _USAGE})
_RESULT = {"content": [], "structuredContent": {}, "_meta": {}, "resultType": "input_required"}
_SERVERS = {
    "a": {"command": "sh", "args": ["-c", "${HOME}"], "env": {"K": "${NOPE:-x}"}, "cwd": ".", "prefix": "a_"},
    "b": {"type": "http", "url": "http://u:p@h:1/mcp", "headers": {"A": "b"}, "excludeTools": ["x*"]},
}
_KCPPS = {
    "model_param": "../weights.gguf",
    "contextsize": 512,
    "gpulayers": -1,
    "usecuda": ["normal", "0"],
    "tensor_split": [1, 2],
    "quantkv": 1,
    "lora": [],
    "jinja_kwargs": '{"a": 1}',
    "router_gpus": "auto",
    "router_memory": "1GB",
    "router_ttl": "5m",
    "router_env": {"A": "b"},
    "router_extra_args": ["-np", "2"],
    "mcp_enabled": True,
    "router_mcp_host": "node",
    "mcp_servers": _SERVERS,
    "router_toolsets": ["t"],
}
_ROUTER = {
    "server": {"bind": "[::1]:8080", "allowed_cidrs": ["10.0.0.0/8"], "allowed_origins": ["https://a.b:443"]},
    "auth": {"inference_keys": ["abc"], "bearer_keys": "def", "admin_keys": ["ghi"]},
    "models": {"config_dir": "~/m", "aliases": {"a": ["b", "c"]}, "from_master": "hub"},
    "backend": {"gpus": [0, 1], "gpu_memory": "8GB, 24GB"},
    "llama": {"binary_path": "sh", "extra_args": ["-t", "1"]},
    "cluster": {"role": "master", "token": "jkl", "labels": {"a": "b"}, "master_url": "http://m", "tls": {}},
    "limits": {"max_queue": 5, "read_timeout": "1m30s", "max_queue_mb": 1.5},
}
_COMMAND = {
    "engine": "command",
    "command": ["sh", "{port}"],
    "weights": "../weights.gguf",
    "env": {"A": "${HOME}"},
}
_TENSORS = {"token_embd.weight": 8, "blk.0.ffn_up_exps.weight": 8, "cls.weight": 8}
_WINDOWED = {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, False]}

# By target: the variant, and the bytes.
SEEDS = {
    "gguf": [
        (
            0,
            _gguf(
                "llama", LLAMA_8B, _TENSORS, {"tokenizer.ggml.tokens": ["a", "b"], "general.file_type": 15}
            ),
        ),
        (2, _gguf("gemma3", LLAMA_8B | _WINDOWED, None, {"tokenizer.chat_template": "{{ tools }} think"})),
        (5, _gguf("bert", {"pooling_type": 1, "attention.causal": False, "rope.freq_base": 0.5}, _TENSORS)),
        (6, _gguf("deepseek2", LLAMA_8B | {"attention.kv_lora_rank": 512, "attention.head_count": [1, 2]})),
    ],
    "envelope": [
        (int(modern), _lines(rpc_request(method, params, modern=modern)[0], result))
        for modern in (False, True)
        for method, params, result in (
            ("tools/call", {"name": "echo", "arguments": {"a": 1}, "_meta": {"progressToken": 1}}, _RESULT),
            ("resources/read", {"uri": "a:b"}, {"code": -32601, "message": "no"}),
            ("initialize", {"protocolVersion": "2025-06-18"}, {}),
        )
    ]
    + [(0, _lines([rpc_request("ping")[0], {"jsonrpc": "2.0", "id": "a", "result": {}}]))],
    "rewriter": [
        (3, _STREAM + b"data: [DONE]\n\n"),
        (
            7,
            _lines(
                {"type": "message_start", "message": {"model": "local"}},
                prefix="event: e\r\ndata: ",
                end="\r\n\r\n",
            ),
        ),
        (1, _lines({"model": "local", "stream_options": {"a": 1}, "chat_template_kwargs": {"k": 2.5}})),
        (9, _BODY),
    ],
    "translator": [
        (24, _lines(_CHAT) + _STREAM),
        (4, _lines(_CHAT) + _BODY),
        (49, _lines(_GENERATE) + _STREAM),
        (5, _lines({"prompt": "hi", "raw": True, "format": {"type": "object"}}) + _STREAM),
        (2, _lines({"input": ["a"], "dimensions": 1, "truncate": False}) + _VECTORS),
        (3, _lines({"prompt": "a"}) + _VECTORS),
    ],
    "agent_translator": [
        (variant, _lines(request | {"stream": stream}) + reply)
        for variant, request in ((12, _MESSAGES), (29, _RESPONSES))
        for stream in (False, True)
        for reply in (_STREAM, _BODY)
    ],
    "infill": [(0, b"data: " + _lines(_FILLED)), (2, _lines(_FILLED)), (7, _STREAM)],
    "config": [
        (0, _lines(_ROUTER)),
        (0, b"server:\n  bind: 0.0.0.0:1\ncluster: &c\n  role: node\n  master: [a, 'b:2']\nlogging: *c\n"),
        (1, _lines(_KCPPS)),
        (
            1,
            _lines(
                _KCPPS
                | {"backend_mode": "kobold", "mcp_servers": [{"name": "a", "definition": _SERVERS["a"]}]}
            ),
        ),
        (
            2,
            b"weights: ../weights.gguf\ncontext: 512\nttl: 10m\nargs: -np 2\ngpus: 0.5\nnodes: {gpu: h100}\n",
        ),
        (2, _lines(_COMMAND)),
        (2, _lines({"engine": "external", "url": "http://h:1/v1", "api_key": "k", "health": "/h"})),
        (2, _lines({"engine": "vllm", "weights": "hf:a/b@main", "memory": "9GB", "parallel": 2})),
        (3, _lines({"mcpServers": _SERVERS})),
        (
            3,
            b'//\n{"inputs": [{"id": "k", "default": "v"}], "servers": {"a": {"command": "${input:k}",},}}',
        ),
    ],
}
