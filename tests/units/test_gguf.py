"""What a GGUF's header says that a model is for, and what it needs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.sizes import MB
from hostler_common.spec import gguf
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.gguf import header_of, read_header
from hostler_node.engines.llama_cpp.memory import buffers
from hostler_node.readers.saved_headers import SavedHeaders
from tests.support.gguf import LLAMA_8B, write_gguf

SMOL = {"block_count": 30, "embedding_length": 576, "attention.head_count": 9, "attention.head_count_kv": 3}
ONE_HEAD = {"block_count": 12, "attention.head_count": 1, "embedding_length": 256}  # 1 KiB a cell and layer
MLA = {"attention.kv_lora_rank": 448, "rope.dimension_count": 64}
STATE = {"ssm.inner_size": 2048, "ssm.state_size": 128}  # 1 MB a slot and layer


@pytest.mark.parametrize(
    ("architecture", "shape", "keys", "purpose"),
    [
        ("llama", {"pooling_type": 0}, {"tokenizer.chat_template": "llama.pooling_type"}, "completion"),
        ("qwen3", {"pooling_type": 3}, {"tokenizer.ggml.tokens": ["word"] * 200_000}, "embedding"),
        ("nomic-bert", {}, {}, "embedding"),
        ("qwen3", {"pooling_type": 4}, {}, "rerank"),
        ("clip", {}, {}, "projector"),
        ("llama", {}, {"general.type": "adapter"}, "other"),
        ("flux", {}, {}, "other"),
    ],
)
def test_purpose(tmp_path, architecture, shape, keys, purpose):
    assert read_header(write_gguf(tmp_path / "m.gguf", architecture, shape, keys=keys)).purpose == purpose


@pytest.mark.parametrize(
    ("architecture", "shape", "flags", "megabytes"),
    [
        ("llama", SMOL, "-c 2048", 45),
        ("llama", SMOL, "-c 8192 -ctk q8_0 --cache-type-v=q8_0", 95.625),
        ("llama", SMOL, "-c 8192 -c 3000", 67.5),
        ("llama", LLAMA_8B, "", 16384),
        ("llama", ONE_HEAD, "-c 1024 -ngl 7", 6),
        ("llama", ONE_HEAD, "-c 1024 -nkvo", 0),
        ("jamba", {**ONE_HEAD, "attention.head_count_kv": [0, 1] * 6}, "-c 1024", 6),
        ("qwen3next", {**ONE_HEAD, "full_attention_interval": 4}, "-c 1024", 3),
        ("gemma3", {**ONE_HEAD, "attention.sliding_window": 512}, "-c 8192 -np 1", 2 * 8 + 10),
        ("gemma3", {**ONE_HEAD, "attention.sliding_window": 512}, "-c 8192 --swa-full", 96),
        ("deepseek2", {**ONE_HEAD, **MLA}, "-c 1024", 12),
        ("bert", ONE_HEAD, "-c 1024", 0),
        ("qwen35", {**ONE_HEAD, **STATE, "full_attention_interval": 4}, "-c 1024 -np 2", 3 + 9 * 2),
        ("granitehybrid", {**ONE_HEAD, **STATE, "attention.head_count_kv": [0, 1] * 6}, "-c 1024", 6 + 6 * 4),
        (
            "kimi-linear",
            {**ONE_HEAD, **MLA, "kda.head_dim": 512, "attention.head_count_kv": [0, 0, 1] * 4},
            "-c 1024 -np 1",
            4 + 8,
        ),
        ("glm4moe", {**ONE_HEAD, "nextn_predict_layers": 1}, "-c 1024", 11),
        ("gemma4", {**ONE_HEAD, "attention.shared_kv_layers": 8}, "-c 1024", 4),
        ("llama4", ONE_HEAD, "-c 65536 -np 1", 3 * 64 + 9 * 8.5),
    ],
)
def test_the_kv_cache(tmp_path, architecture, shape, flags, megabytes):
    header = read_header(write_gguf(tmp_path / "m.gguf", architecture, shape))
    assert (
        buffers(header, LLAMA_CPP.parse(flags.split()), on_gpu=True, has_all_logits=True).cache
        == megabytes * MB
    )


@pytest.mark.parametrize(
    ("flags", "size"),
    [("", 222), ("-ngl 2", 112), ("-ngl 0", 0), ("--n-cpu-moe 1", 122), ("-ot exps=CPU,x=CUDA0", 22)],
)
def test_only_the_weights_that_are_offloaded_count_over_all_shards(tmp_path, flags, size):
    first, second = ({f"blk.{n}.attn_q.weight": 10, f"blk.{n}.ffn_up_exps.weight": 100} for n in range(2))
    write_gguf(tmp_path / "m-00002-of-00002.gguf", tensors={**second, "output.weight": 2})
    file = tmp_path / "m-00001-of-00002.gguf"
    header = read_header(
        write_gguf(file, shape={"block_count": 2}, tensors={"token_embd.weight": 1000, **first})
    )
    assert buffers(header, LLAMA_CPP.parse(flags.split()), on_gpu=True, has_all_logits=True).weights == size
    assert buffers(header, LLAMA_CPP.parse(flags.split()), on_gpu=False, has_all_logits=True).weights == 1222


@given(data=st.data())
def test_a_damaged_header_is_refused_or_gives_sizes(tmp_path_factory, data):
    shape = {**SMOL, "attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False]}
    file = write_gguf(
        tmp_path_factory.getbasetemp() / "damaged.gguf", shape=shape, keys={"words": ["a", "b"]}
    )
    damaged = bytearray(file.read_bytes())
    for place in data.draw(st.lists(st.integers(0, len(damaged) - 1), max_size=3)):
        damaged[place] = data.draw(st.sampled_from([0, 1, 6, 8, 9, 127, 255]))
    file.write_bytes(damaged[: data.draw(st.just(len(damaged)) | st.integers(0, len(damaged)))])
    if header := header_of(str(file)):
        assert (
            header.purpose
            and buffers(header, LLAMA_CPP.parse(["-c", "512"]), on_gpu=True, has_all_logits=True).total >= 0
        )


def test_a_header_is_read_once_across_starts_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(gguf.KNOWN_HEADERS, "packed", {})
    file, saved = tmp_path / "m.gguf", tmp_path / "state/headers"
    write_gguf(file, "llama", SMOL, keys={"tokenizer.ggml.tokens": ["word"] * 2000})
    headers, first = SavedHeaders(saved), read_header(file)
    headers.save()
    gguf.KNOWN_HEADERS.packed = {}
    SavedHeaders(saved)
    with monkeypatch.context() as unread:
        unread.delattr(gguf, "parse_header")
        assert read_header(file) == first and first.vocabulary == 2000
    write_gguf(file, "qwen3", SMOL)
    saved.write_bytes(saved.read_bytes()[:-9])
    SavedHeaders(saved)
    assert read_header(file).architecture == "qwen3"
