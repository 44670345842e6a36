"""What a folder of safetensors says that its model is for, and what it needs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.sizes import GB, MB
from hostler_common.spec.engine_flags import VLLM
from hostler_node.engines.pytorch.folder import read_config, tasks_of
from hostler_node.engines.pytorch.memory import cache_bytes
from hostler_node.engines.vllm import Vllm
from tests.units.test_documents import config, read  # noqa: F401

# One layer of these takes 1 KiB a token, and so 128 MB for the context of the tests.
LAYERS = {"num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
CONTEXT, FULL = 131072, 128
WINDOW = {"sliding_window": 1024}  # With a batch beside it, such a layer takes 9 MB.
HYBRID = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": {
        "num_hidden_layers": 64,
        "layer_types": ["linear_attention"] * 3 * 16 + ["full_attention"] * 16,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 262144,
    },
}


@pytest.mark.parametrize(
    ("declared", "megabytes"),
    [
        pytest.param({}, 12 * FULL, id="Llama"),
        pytest.param({"model_type": "qwen2", **WINDOW, "use_sliding_window": False}, 12 * FULL, id="Qwen2"),
        pytest.param({"model_type": "mistral", **WINDOW}, 12 * 9, id="Mistral"),
        pytest.param({"model_type": "mistral", "sliding_window": None}, 12 * FULL, id="Mistral Small"),
        pytest.param({"full_attention_interval": 4}, 3 * FULL, id="Qwen3-Next"),
        pytest.param(
            {"layer_types": ["sliding_attention", "full_attention"] * 6, **WINDOW},
            6 * (FULL + 9),
            id="gpt-oss",
        ),
        pytest.param({"model_type": "gemma3_text", **WINDOW}, 2 * FULL + 10 * 9, id="Gemma 3"),
        pytest.param(
            {
                "layer_types": ["sliding_attention", "full_attention"] * 6,
                **WINDOW,
                "num_kv_shared_layers": 8,
                "global_head_dim": 256,
            },
            2 * (2 * FULL + 9),
            id="Gemma 4",
        ),
        pytest.param({"per_layer_config": {"05": {"head_dim": 256}}}, 13 * FULL, id="Gemma 4, saved again"),
        pytest.param(
            {"model_type": "llama4_text", "attention_chunk_size": 8192}, 3 * FULL + 9 * 16, id="Llama 4"
        ),
        pytest.param({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 12 * 144, id="DeepSeek"),
        pytest.param(
            {
                "kv_lora_rank": 512,
                "qk_rope_head_dim": 64,
                "linear_attn_config": {"full_attn_layers": [4, 12]},
            },
            2 * 144,
            id="Kimi Linear",
        ),
        pytest.param({"hybrid_override_pattern": "M-M*-MEM*-M-"}, 2 * FULL, id="Nemotron-H"),
        pytest.param({"layer_types": ["mamba"] * 11 + ["attention"]}, FULL, id="Granite 4"),
        pytest.param({"attn_layer_period": 8, "attn_layer_offset": 4}, FULL, id="Jamba"),
        pytest.param({"full_attn_idxs": [2, 5]}, 2 * FULL, id="LFM2"),
        pytest.param({"hybrid_layer_pattern": [0, 1, 1] * 4, **WINDOW}, 4 * FULL + 8 * 9, id="MiMo"),
    ],
)
def test_the_cache_of_one_context(declared, megabytes):
    assert cache_bytes(LAYERS | declared, CONTEXT, 2) == megabytes * MB


@given(
    st.dictionaries(
        st.sampled_from(
            [*LAYERS, *WINDOW, "layer_types", "per_layer_config", "model_type", "linear_attn_config"]
        ),
        st.from_type(int | str | None | list[str] | dict[str, int]),
    )
)
def test_any_config_gives_a_size(declared):
    assert cache_bytes(declared, CONTEXT, 2) >= 0


@pytest.mark.parametrize(
    ("args", "gigabytes"),
    [
        ("", 36 + 16 + 2),
        ("--max-model-len 16384", 36 + 1 + 2),
        ("--kv_cache_dtype fp8", 36 + 8 + 2),
        ("--kv-cache-memory-bytes 5G --cpu-offload-gb 6", 30 + 5 + 2),
        ("-dp 2", 2 * (36 + 16) + 2),
        ("""-sc '{"model": "./big"}'""", 2 * 36 + 16 + 2),
    ],
)
def test_the_estimate_of_a_hybrid_model_follows_its_flags(config, read, args, gigabytes):  # noqa: F811
    (folder := config.models.config_dir / "big").mkdir()
    (folder / "config.json").write_text(json.dumps(HYBRID))
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(30 * GB)
    model = read(json.dumps({"engine": "vllm", "weights": "./big", "args": args}))
    assert Vllm.estimate(model, config, on_gpu=True).size == gigabytes * GB


@pytest.mark.parametrize(
    ("architecture", "modules", "args", "tasks"),
    [
        ("Qwen3ForCausalLM", None, "", "completion"),
        ("BertModel", None, "", "embedding rerank"),
        ("Qwen3ForCausalLM", [{"type": "sentence_transformers.models.Pooling"}], "", "embedding rerank"),
        ("Qwen3ForCausalLM", None, "--runner pooling", "embedding rerank"),
        ("XLMRobertaForSequenceClassification", None, "", "rerank"),
        ("ChatGLMModel", None, "", "completion"),
    ],
)
def test_what_a_folder_serves(tmp_path, architecture, modules, args, tasks):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    serves = tasks_of(str(tmp_path), read_config(str(tmp_path)), VLLM.parse(args.split()))
    assert " ".join(task for task, is_served in serves.items() if is_served) == tasks
