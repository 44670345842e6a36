"""Which files a name means, in a repository and in a folder: by what their headers say."""

import json

import pytest

from hostler_cli.starter_models import write_models
from hostler_cli.starter_ollama import read_store
from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest
from hostler_common.spec.document import document_of
from hostler_common.spec.hub_client import resolve
from tests.support.gguf import KINDS, gguf_bytes, write_gguf


def models(*paths):
    return dict.fromkeys(paths, "model")


QUANTS = models("m-BF16.gguf", "m-F16.gguf", "m-Q8_0.gguf", "m.q4_k_m.gguf", "m-UD-Q4_K_M.gguf")
QUANTS |= {"m-Q4_K_M-imatrix.gguf": "imatrix"}
SHARDS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
SPLIT = models(*SHARDS[::-1], "m-Q6_K_L-00001-of-00003.gguf")
PONY = {"MTP/pony-Q8_0-MTP.gguf": "mtp", "pony-Q8_0.gguf": "model"}
WHOLE = {"Pony-9B-MTP-Q4_K_M.gguf": "model with mtp"}
MISTRAL = "config.json params.json tekken.json tokenizer.model.v3 1_Pooling/config.json"
FOLDER = (
    f"{MISTRAL} model.safetensors consolidated.safetensors net.py pytorch_model.bin onnx/config.json m.gguf"
)


@pytest.fixture
def chosen(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)

    def chosen(suffix, files, args="", **settings):
        """`files` has the kind of each GGUF, or is the names of other files."""
        if isinstance(files, str):
            hub.publish("a/b", dict.fromkeys(files.split(), b"x"))
        else:
            hub.publish("a/b", {path: gguf_bytes(*KINDS[kind]) for path, kind in files.items()})
        document = document_of({"weights": f"hf:a/b{suffix}", "args": args, **settings}, "")
        return " ".join(file.path for file in resolve(document.reference, 5).files)

    return chosen


@pytest.mark.parametrize(
    ("suffix", "files", "expected"),
    [
        (":f16", QUANTS, "m-F16.gguf"),
        ("", QUANTS, "m.q4_k_m.gguf"),
        (":UD-Q4_K_M", QUANTS, "m-UD-Q4_K_M.gguf"),
        ("", models("m-F16.gguf", "m-Q8_0.gguf"), "m-Q8_0.gguf"),
        ("/m-BF16.gguf", models("big-m-BF16.gguf") | QUANTS, "m-BF16.gguf"),
        (":Q6_K", SPLIT, " ".join(SHARDS)),
        ("/m-Q6_K-00002-of-00002.gguf", SPLIT, " ".join(SHARDS)),
        (":Q4_0", models("m-q4_0-00001-of-00002.gguf", "m-q4_0.gguf"), "m-q4_0.gguf"),
        (":Q8_0", PONY, "pony-Q8_0.gguf"),
        ("", {"a-Q8_0.gguf": "assistant", "b-Q8_0.gguf": "eagle3", "c-F16.gguf": "model"}, "c-F16.gguf"),
        (":Q4_K_M", WHOLE, "Pony-9B-MTP-Q4_K_M.gguf"),
        ("/Pony-9B-MTP-Q4_K_M.gguf", WHOLE, "Pony-9B-MTP-Q4_K_M.gguf"),
        (":Q4_0", models("m-imatrix-Q4_0.gguf"), "m-imatrix-Q4_0.gguf"),
        ("", {"eyes-Q8_0.gguf": "projector", "m-F16.gguf": "model"}, "m-F16.gguf eyes-Q8_0.gguf"),
        (
            ":Q8_0",
            models("m-Q8_0.gguf")
            | dict.fromkeys(("mmproj-F32.gguf", "mmproj-F16.gguf", "x/mmproj-Q8_0.gguf"), "projector"),
            "m-Q8_0.gguf mmproj-F16.gguf",
        ),
        (
            ":Q8_0",
            {"mmproj-Q8_0.gguf": "projector", "x/m-Q8_0.gguf": "model", "x/mmproj-F32.gguf": "projector"},
            "x/m-Q8_0.gguf x/mmproj-F32.gguf",
        ),
        (
            ":Q8_0",
            {
                "m-Q8_0.gguf": "wide model",
                "mmproj-Q8_0.gguf": "projector",
                "mmproj-F32.gguf": "wide projector",
            },
            "m-Q8_0.gguf mmproj-F32.gguf",
        ),
    ],
)
def test_the_files_of_a_gguf(chosen, suffix, files, expected):
    assert chosen(suffix, files) == expected


@pytest.mark.parametrize(
    ("suffix", "files", "error"),
    [
        (":Q5_0", QUANTS, "has no Q5_0; choose from BF16, F16, Q4_K_M, Q8_0, UD-Q4_K_M"),
        (":Q6_K_L", SPLIT, "lacks 'm-Q6_K_L-00002-of-00003.gguf'"),
        (
            "/model-Q8_0.gguf",
            models("draft-model-Q8_0.gguf"),
            "no model-Q8_0.gguf; choose from draft-model-Q8_0",
        ),
        (
            ":Q8_0",
            models("draft-m-Q8_0.gguf", "m-Q8_0.gguf"),
            "several .* from draft-m-Q8_0.gguf, m-Q8_0.gguf",
        ),
        ("", models("m-Q2_K.gguf", "m-F16.gguf"), "several models; name one"),
        ("/MTP/pony-Q8_0-MTP.gguf", PONY, "is a draft model, .* choose from pony-Q8_0.gguf"),
        ("", {"m.gguf": "projector"}, "has no GGUF model"),
        ("", "model.safetensors", "no GGUF model; .* or use engine: vllm"),
    ],
)
def test_what_cannot_be_chosen_says_what_can(chosen, suffix, files, error):
    with pytest.raises(BadRequest, match=error):
        chosen(suffix, files)


def test_a_draft_model_is_fetched_if_a_flag_asks_for_one_that_the_model_lacks(chosen):
    files = PONY | {"eagle3-pony.gguf": "eagle3"}
    assert chosen(":Q8_0", files, "--spec-type draft-mtp") == "pony-Q8_0.gguf MTP/pony-Q8_0-MTP.gguf"
    assert chosen(":Q8_0", files, "--spec_type ngram-mod,draft-eagle3") == "pony-Q8_0.gguf eagle3-pony.gguf"
    assert chosen(":Q8_0", files, "--spec-type draft-mtp -md /own.gguf") == "pony-Q8_0.gguf"
    assert chosen(":Q4_K_M", files | WHOLE, "--spec-type draft-mtp") == "Pony-9B-MTP-Q4_K_M.gguf"
    with pytest.raises(BadRequest, match="no draft model for --spec-type draft-dflash"):
        chosen(":Q8_0", files, "--spec-type draft-dflash")


def test_a_long_header_is_read_in_steps_and_other_quants_are_not_read_at_all(hub, chosen):
    drafter = gguf_bytes(*KINDS["mtp"], keys={"tokenizer.ggml.tokens": ["word"] * 50_000})
    others = {f"m-Q{bits}_0.gguf": gguf_bytes(*KINDS["model"]) for bits in (4, 5, 8)}
    hub.publish("a/b", {"a-Q8_0.gguf": drafter, **others})
    assert resolve(document_of({"weights": "hf:a/b:Q8_0"}, "").reference, 5).weights == "m-Q8_0.gguf"
    assert hub.peeks == ["a-Q8_0.gguf", "a-Q8_0.gguf", "m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("args", "further"),
    [
        ("", "model.safetensors"),
        ("--trust_remote_code", "model.safetensors net.py"),
        ("--load_format mistral", "consolidated.safetensors"),
        ("--config-format=mistral", "consolidated.safetensors"),
    ],
)
def test_a_folder_has_the_one_copy_of_the_weights_that_its_flags_load(chosen, args, further):
    assert chosen("", FOLDER, args, engine="vllm") == f"{MISTRAL} {further}"


def test_a_folders_engine_is_told_of_a_repository_that_has_only_ggufs(chosen):
    with pytest.raises(BadRequest, match=r"no \.safetensors file; .* use engine: llama\.cpp"):
        chosen("", QUANTS, engine="vllm")


@pytest.mark.parametrize(
    ("files", "projectors", "left_out"),
    [
        (
            {"pony": "model", "mtp-pony": "mtp", "mmproj": "projector"},
            {"pony": "mmproj"},
            "mtp-pony.gguf: it is a draft model",
        ),
        (
            {"m-Q4_0": "model", "F16/m-F16": "model", "mmproj-Q8_0": "projector", "mmproj-F16": "projector"},
            {"m-Q4_0": "mmproj-Q8_0", "m-F16": "mmproj-F16"},
            "",
        ),
        ({"a": "model", "b": "wide model", "p": "wide projector"}, {"a": "", "b": "p"}, ""),
        (
            {"a": "model", "b": "model with mtp", "p": "projector"},
            {"a": "", "b": ""},
            "may be a.gguf or b.gguf",
        ),
    ],
)
def test_init_gives_each_model_its_projector_and_makes_no_model_of_a_drafter(
    tmp_path, files, projectors, left_out
):
    for name, kind in files.items():
        write_gguf(tmp_path / f"weights/{name}.gguf", *KINDS[kind])
    config = Config.model_validate(
        {"file": tmp_path / "c.yaml"}, context={"base": tmp_path, "windows": False}
    )
    lines = write_models(config, tmp_path / "weights", read_store(None))
    notes = "".join(line for line in lines if line.startswith("left out"))
    written = {file.stem: json.loads(file.read_bytes()) for file in config.models.config_dir.iterdir()}
    named = {name: settings.get("mmproj", "").rpartition("/")[2] for name, settings in written.items()}
    assert {name: file.removesuffix(".gguf") for name, file in named.items()} == projectors
    assert left_out in notes and bool(notes) == bool(left_out)
