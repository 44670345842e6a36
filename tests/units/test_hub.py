"""From an `hf:` name to files: its spellings, llama.cpp's choice of quant, and listings that are unsafe."""

import msgspec
import pytest

from hostler_common.errors import BadRequest, Forbidden, Unavailable
from hostler_common.spec.hub import HubFile, Layout, Pin, choose_files, parse_reference
from hostler_common.spec.hub_client import resolve
from tests.support.processes import free_port

COMMIT = "c" * 40
QUANTS = "m-BF16.gguf m-F16.gguf m-Q8_0.gguf m.q4_k_m.gguf m-Q4_K_M-imatrix.gguf README.md"
SPLIT = "Q6_K/m-Q6_K-00002-of-00002.gguf Q6_K/m-Q6_K-00001-of-00002.gguf m-Q6_K_L-00001-of-00003.gguf"


def chosen(name, paths, layout=Layout.GGUF, **options):
    listing = [HubFile(path, 1, "a" * 64) for path in (paths.split() if isinstance(paths, str) else paths)]
    pin = choose_files(parse_reference(name, layout, **options), COMMIT, listing)
    return " ".join(file.path for file in pin.files)


@pytest.mark.parametrize(
    "typed", ["hf:Org/Repo@v1.0:Q4_K_M", "HF:Org/Repo:Q4_K_M@v1.0", " hf://Org/Repo@v1.0:Q4_K_M "]
)
def test_spellings_of_one_name(typed):
    reference = parse_reference(typed, Layout.GGUF)
    assert (reference.repository, reference.revision, reference.quant) == ("Org/Repo", "v1.0", "Q4_K_M")


@pytest.mark.parametrize(
    "typed", ["hf:", "hf:../x", "hf:a/b/c", "hf:a/b:", "hf:a/b@x:Q4@y", "hf:a b/c", "hf:a/b?x"]
)
def test_a_malformed_name_is_refused(typed):
    with pytest.raises(ValueError, match="must look like hf:ORG/REPO"):
        parse_reference(typed, Layout.GGUF)


@pytest.mark.parametrize(
    ("name", "paths", "expected"),
    [
        ("hf:a/b:f16", QUANTS, "m-F16.gguf"),
        ("hf:a/b", QUANTS, "m.q4_k_m.gguf"),
        ("hf:a/b", "m-F16.gguf m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("hf:a/b", "mmproj-Q8_0.gguf m-F16.gguf", "m-F16.gguf mmproj-Q8_0.gguf"),
        ("hf:a/b/m-BF16.gguf", "big-m-BF16.gguf " + QUANTS, "m-BF16.gguf"),
        ("hf:a/b:Q6_K", SPLIT, "Q6_K/m-Q6_K-00001-of-00002.gguf Q6_K/m-Q6_K-00002-of-00002.gguf"),
        (
            "hf:a/b:Q8_0",
            "m-Q8_0.gguf mmproj-F32.gguf mmproj-F16.gguf x/mmproj-Q8_0.gguf",
            "m-Q8_0.gguf mmproj-F16.gguf",
        ),
        (
            "hf:a/b:Q8_0",
            "mmproj-Q8_0.gguf x/m-Q8_0.gguf x/mmproj-F32.gguf",
            "x/m-Q8_0.gguf x/mmproj-F32.gguf",
        ),
    ],
)
def test_the_files_of_a_gguf(name, paths, expected):
    assert chosen(name, paths) == expected


def test_a_folder_has_one_copy_of_the_weights_and_no_code_unless_it_is_trusted():
    wanted = "config.json model-00001-of-00001.safetensors tokenizer.model 1_Pooling/config.json"
    listing = (
        f"{wanted} net.py pytorch_model.bin consolidated.safetensors onnx/config.json m.gguf runs/1:2.json"
    )
    assert chosen("hf:a/b", listing, Layout.FOLDER) == chosen("hf:a/b", listing, Layout.EITHER) == wanted
    assert chosen("hf:a/b", listing, Layout.FOLDER, with_code=True) == f"{wanted} net.py"


@pytest.mark.parametrize(
    ("name", "paths", "layout", "error"),
    [
        ("hf:a/b:Q5_0", QUANTS, Layout.GGUF, "has no Q5_0; choose from BF16, F16, Q4_K_M, Q8_0"),
        ("hf:a/b:Q6_K_L", SPLIT, Layout.GGUF, "lacks 'm-Q6_K_L-00002-of-00003.gguf'"),
        ("hf:a/b", "model.safetensors", Layout.GGUF, "no GGUF model; .* or use engine: vllm"),
        ("hf:a/b", QUANTS, Layout.FOLDER, "no .safetensors file; .* use engine: llama.cpp"),
    ],
)
def test_what_cannot_be_chosen_says_what_can(name, paths, layout, error):
    with pytest.raises(ValueError, match=error):
        chosen(name, paths, layout)


@pytest.mark.parametrize(
    "path",
    [
        "../m.gguf",
        "/tmp/m.gguf",
        "a/../../m.gguf",
        "..\\m.gguf",
        "C:m.gguf",
        ".. /m.gguf",
        "a//m.gguf",
        "\0.gguf",
    ],
)
def test_no_path_can_leave_the_cache_whether_a_hub_or_a_master_sends_it(path):
    with pytest.raises(ValueError, match="unsafe path"):
        chosen("hf:a/b", [path])
    sent = {"repository": "a/b", "commit": COMMIT, "files": [{"path": path, "size": 1, "hash": "a" * 64}]}
    with pytest.raises(ValueError, match="unsafe path"):
        msgspec.convert(sent, Pin)


@pytest.mark.parametrize(
    "change", [{"repository": "../b"}, {"weights": "/etc/passwd"}, {"commit": "../x"}, {"hash": "../x"}]
)
def test_nor_can_any_other_part_of_a_pin(change):
    file = {"path": "m.gguf", "size": 1, "hash": change.get("hash", "a" * 64)}
    with pytest.raises(ValueError):
        msgspec.convert({"repository": "a/b", "commit": COMMIT, "files": [file], **change}, Pin)


def test_the_hub_is_listed_page_by_page_and_its_refusals_name_their_remedies(hub, monkeypatch):
    def pin_of(name, token=""):
        monkeypatch.setenv("HF_TOKEN", token)
        return resolve(parse_reference(name, Layout.GGUF), 5)

    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    first = hub.publish("a/b", {f"m-Q{bits}_0.gguf": b"GGUF" for bits in range(1, 9)})
    second = hub.publish("a/b", {"new.gguf": b"GGUF"})
    assert (pin_of("hf:a/b").commit, pin_of(f"hf:a/b@{first}").weights) == (second, "m-Q8_0.gguf")
    hub.tokens["a/b"] = "hf_right"
    assert pin_of("hf:a/b", "hf_right").commit == second
    for name, token, kind, error in [
        ("hf:a/b", "", Forbidden, "a/b is gated: set HF_TOKEN on the node"),
        ("hf:a/b", "hf_wrong", Forbidden, "give the account of HF_TOKEN access"),
        ("hf:a/b", "hf_wrong\nX: y", Forbidden, "HF_TOKEN must be printable"),
        ("hf:a/typo", "", Forbidden, "has no a/typo to show; check the name"),
        ("hf:a/b@nope", "hf_right", BadRequest, "no such revision"),
    ]:
        with pytest.raises(kind, match=error) as caught:
            pin_of(name, token)
        assert "hf_" not in str(caught.value)
    monkeypatch.setenv("HF_ENDPOINT", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match=r"the connection to the hub at 127\.0\.0\.1"):
        pin_of("hf:a/b")
