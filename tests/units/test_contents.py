"""Two replicas are one model only if all that changes their answers is the same."""

import json
import os
import shutil

import pytest

from hostler_common.config.file import read_config
from hostler_node.readers.folder import ModelFolder
from hostler_node.readers.hashes import SMALL_FILE_BYTES, FileHashes
from tests.support.gguf import write_gguf

FILES = {
    "t.jinja": "one",
    "l.gguf": "one",
    "v.yaml": "dtype: half",
    "hf/model.safetensors": "one",
    "hf/config.json": "{}",
    "hf/tokenizer.json": "one",
    "hf/1_Pooling/config.json": "one",
    "hf/README.md": "one",
}
LLAMA, KOBOLD = {"weights": "w.gguf"}, {"model_param": "w.gguf", "backend_mode": "kobold"}
VLLM = {"engine": "vllm", "weights": "./hf"}


def command(*words, **settings):
    return {"engine": "command", "command": ["llama-server", "--port", "{port}", *words], **settings}


def config_in(home, **settings):
    (home / "config.yaml").write_text(json.dumps({"auth": {"admin_keys": "k" * 20}, **settings}))
    return read_config(home / "config.yaml").require_config()


@pytest.fixture
def on_a_node(tmp_path):
    def on_a_node(settings, files=(), **node):
        """What a master compares, from a new node with files of its own. {here} is its folder of models."""
        folder = tmp_path / str(len(os.listdir(tmp_path))) / "kcpps"
        write_gguf(folder / "w.gguf")
        for name, text in (FILES | dict(files)).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        name = "M.kcpps" if "model_param" in settings else "M.model.yaml"
        (folder / name).write_text(json.dumps(settings).replace("{here}", str(folder)))
        scan = ModelFolder(config_in(folder.parent, backend={"mode": "llama"}, **node)).scan()
        assert not scan.broken
        return scan.models["M"].identity, scan.models["M"].contents.digest

    return on_a_node


@pytest.mark.parametrize(
    ("model", "change"),
    [
        *(
            (LLAMA, {"args": args})
            for args in (
                "--chat-template-file t.jinja",
                "--chat-template chatml",
                "--lora l.gguf",
                "--mmproj l.gguf",
                "--override-kv llama.expert_used_count=int:2",
                "--pooling cls",
                "--rope-scaling yarn",
                "-ctk q4_0",
                "-c 512",
                "-n 5",
                "--dry-allowed-length 3",
                "--a-flag-of-next-year",
            )
        ),
        (LLAMA, {"env": {"LLAMA_ARG_THINK_BUDGET": "0"}}),
        ({"model_param": "w.gguf"}, {"quantkv": 2}),
        (KOBOLD, {"overridekv": "a=int:1"}),
        (KOBOLD, {"router_extra_args": ["--moeexperts", "2"]}),
        (VLLM, {"args": "--hf-overrides.rope_theta 5"}),
        (VLLM, {"args": "--config v.yaml"}),
        (command(), command("--temp", "0")),
        (command("-hf", "a/b"), command("-hf", "a/c")),
        (command(), {"env": {"LLAMA_ARG_CHAT_TEMPLATE": "chatml"}}),
    ],
)
def test_a_setting_that_changes_answers_counts_and_leaves_the_stored_identity(on_a_node, model, change):
    before, after = on_a_node(model), on_a_node(model | change)
    assert before[0] == after[0] and before[1] != after[1]


def test_a_nodes_extra_arguments_count(on_a_node):
    assert on_a_node(LLAMA) != on_a_node(LLAMA, llama={"extra_args": ["--chat-template", "chatml"]})
    assert on_a_node(LLAMA) == on_a_node(LLAMA, llama={"extra_args": ["-t", "2"]})


@pytest.mark.parametrize(
    ("model", "file"),
    [
        (LLAMA | {"args": "--chat-template-file {here}/t.jinja"}, "t.jinja"),
        (LLAMA | {"args": "--lora-scaled {here}/l.gguf:0.5,{here}/w.gguf:1"}, "l.gguf"),
        (LLAMA | {"env": {"LLAMA_ARG_CHAT_TEMPLATE_FILE": "{here}/t.jinja"}}, "t.jinja"),
        (KOBOLD | {"chatcompletionsadapter": "t.jinja"}, "t.jinja"),
        (VLLM, "hf/config.json"),
        (VLLM, "hf/tokenizer.json"),
        (VLLM, "hf/1_Pooling/config.json"),
        (VLLM, "hf/consolidated.safetensors"),
        (VLLM | {"args": ["--chat-template={here}/t.jinja"]}, "t.jinja"),
        (VLLM | {"args": ["--lora-modules", '{"name": "a", "path": "{here}/l.gguf"}']}, "l.gguf"),
        (command("--chat-template-file", "{here}/t.jinja"), "t.jinja"),
        (
            command(command=["vllm", "serve", "{here}/hf", "--port={port}", "--host=::1"]),
            "hf/model.safetensors",
        ),
    ],
)
def test_a_file_counts_by_its_bytes_and_not_by_its_path(on_a_node, model, file):
    assert on_a_node(model) == on_a_node(model) != on_a_node(model, {file: "two"})


def test_it_counts_which_of_a_folders_files_has_which_bytes(on_a_node):
    assert on_a_node(VLLM, {"hf/tokenizer.json": "two"}) != on_a_node(
        VLLM, {"hf/1_Pooling/config.json": "two"}
    )


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (LLAMA, {"args": "-t 2 -ngl 99 -fa on -ub 64 -np 2 --mlock -ctk f16 -md l.gguf --metrics -a X"}),
        (LLAMA | {"args": "--temp 0 -s 1"}, {"args": "--seed 1 --temperature=0"}),
        (KOBOLD, {"threads": 2, "quantkv": 0, "ropeconfig": [0.0, 10000.0], "moeexperts": -1}),
        (VLLM, {"args": "--enforce-eager --gpu-memory-utilization 0.5 --enable-prefix-caching -O3"}),
        (command("--node-name", "a"), command("--node-name", "b", "-t", "2")),
    ],
)
def test_speed_placement_and_spelling_do_not_count(on_a_node, model, change):
    assert on_a_node(model) == on_a_node(model | change, {"hf/README.md": "two"})


def test_the_hubs_hash_is_taken_until_the_file_is_written_to(tmp_path):
    config, file = config_in(tmp_path), write_gguf(tmp_path / "w.gguf", tensors={"a": SMALL_FILE_BYTES})
    os.utime(file, (2**33, 2**33))
    assert FileHashes(config).of(file, "v1", "f" * 64).sha256 is None
    os.utime(file, (2, 2))
    hashes = FileHashes(config)
    assert hashes.of(file, "v1", "f" * 64).sha256 == "f" * 64
    hashes.save(may_forget=True)
    os.link(file, tmp_path / "another revision")
    assert FileHashes(config).of(file, "v1", "f" * 64).sha256 == "f" * 64
    shutil.copyfile(write_gguf(tmp_path / "x.gguf", tensors={"b": SMALL_FILE_BYTES}), file)
    os.utime(file, (1, 1))
    assert FileHashes(config).of(file, "v1", "f" * 64).sha256 is None
