"""`hostler init` on an Ollama store, and the context that it chooses."""

import hashlib
import json

import pytest
import yaml

from hostler_cli import starter
from hostler_common.config.file import read_config
from tests.support.gguf import LLAMA_8B, gguf_bytes, write_gguf
from tests.support.processes import hostler

LIBRARY = "registry.ollama.ai/library"


def add_to_store(store, path, **layers):
    entries = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries or None}))
    return manifest


def written(folder):
    return {file.stem: json.loads(file.read_text()) for file in (folder / "kcpps").iterdir()}


@pytest.mark.parametrize("given", [".ollama/models", ".ollama"])
def test_an_ollama_store_keeps_its_names_prompts_and_parameters_and_what_is_left_is_named(tmp_path, given):
    store, weights = tmp_path / ".ollama/models", gguf_bytes(keys={"tokenizer.chat_template": "x"})
    parameters = json.dumps({"num_ctx": 4096, "temperature": 0.2, "mirostat": 1, "stop": ["X"]}).encode()
    add_to_store(
        store, f"{LIBRARY}/smollm2/135m", model=weights, system=b"Say arr.", params=parameters, template=b"T"
    )
    add_to_store(store, f"{LIBRARY}/plain/latest", model=gguf_bytes(), license=b"MIT")
    add_to_store(store, "hf.co/a/b-GGUF/Q8_0", model=weights, projector=gguf_bytes("clip"))
    add_to_store(store, f"{LIBRARY}/large/cloud")
    add_to_store(store, f"{LIBRARY}/cut/latest").write_text('{"layers": [')
    add_to_store(store, f"{LIBRARY}/other/latest", model=b"<html>")
    result = hostler("init", tmp_path / given, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    models = written(tmp_path)
    assert (
        models.keys() == {"smollm2:135m", "plain", "hf.co-a-b-GGUF:Q8_0"}
        and "mmproj" in models["hf.co-a-b-GGUF:Q8_0"]
    )
    own = models["smollm2:135m"]
    assert own["model_param"] == str(store / f"blobs/sha256-{hashlib.sha256(weights).hexdigest()}")
    assert (own["contextsize"], own["router_system_prompt"], own["router_extra_args"]) == (
        4096,
        "Say arr.",
        ["--temp", "0.2"],
    )
    aliases = yaml.safe_load((tmp_path / "config.yaml").read_text())["models"]["aliases"]
    assert aliases == {"hf.co/a/b-GGUF:Q8_0": "hf.co-a-b-GGUF:Q8_0"}
    for line in (
        'smollm2:135m goes without its TEMPLATE, PARAMETER mirostat, PARAMETER stop ["X"]',
        "plain: its GGUF has no chat template",
        *(f"left out {name}: " for name in ("large:cloud", "cut", "other")),
    ):
        assert line in result.stdout


@pytest.mark.parametrize(
    ("memory", "context"), [("24GB", 65536), ("12GB", 32768), ("9GB", 16384), ("4GB", 8192)]
)
def test_the_context_is_the_largest_that_the_gpu_has_room_for(tmp_path, memory, context):
    write_gguf(tmp_path / "gguf/large.gguf", shape=LLAMA_8B, tensors={"blk.0.attn_q.weight": 4_500_000_000})
    write_gguf(tmp_path / "gguf/short.gguf", shape={"context_length": 2048})
    (tmp_path / "config.yaml").write_text(
        f"backend: {{gpu_memory: {memory}}}\nsecurity: {{profile: trusted_lan}}"
    )
    result = hostler("init", "gguf", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert {name: each["contextsize"] for name, each in written(tmp_path).items()} == {
        "large": context,
        "short": 2048,
    }


@pytest.mark.parametrize(
    ("installed", "ranking"),
    [
        ([], {}),
        (["fastembed", "sentence_transformers"], {"embedder": "onnx"}),
        (["sentence_transformers"], {"embedding_model": "sentence-transformers/all-MiniLM-L6-v2"}),
    ],
)
def test_meaning_is_turned_on_where_an_embedder_is_installed(tmp_path, monkeypatch, installed, ranking):
    monkeypatch.setattr(starter, "find_spec", installed.__contains__)
    starter.write_config(tmp_path / "config.yaml")
    findings = read_config(tmp_path / "config.yaml")
    assert (
        findings.require_config().ranking.model_dump(exclude_unset=True) == ranking and not findings.warnings
    )
