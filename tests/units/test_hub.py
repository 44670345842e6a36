"""From an `hf:` name to files: its spellings, the hub's refusals, and listings that are unsafe."""

import msgspec
import pytest

from hostler_common.errors import BadRequest, Forbidden, OverLimit, Unavailable
from hostler_common.spec.document import read_document
from hostler_common.spec.file_choice import choose_files
from hostler_common.spec.hub import HubFile, Layout, Pin, parse_reference
from hostler_common.spec.hub_client import resolve
from hostler_master.declarations.applying import checked_document
from hostler_node.downloads.own_pins import OwnPins
from tests.fakes.hub import EXPIRED_TOKEN
from tests.support.processes import free_port
from tests.units.test_documents import config  # noqa: F401

COMMIT = "c" * 40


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
    ("typed", "name"),
    [
        ("hf.co/Org/Repo:Q8_0", "hf:Org/Repo:Q8_0"),
        (" Org/Repo:ud-iq2_xxs ", "hf:Org/Repo:ud-iq2_xxs"),
        ("Org/Repo@v1:BF16", "hf:Org/Repo@v1:BF16"),
        ("https://huggingface.co/Org/Repo/", "hf:Org/Repo"),
        ("HuggingFace.co/Org/Repo?library=vllm#usage", "hf:Org/Repo"),
        ("https://www.huggingface.co/Org/Repo/tree/main", "hf:Org/Repo"),
        ("https://huggingface.co/Org/Repo/tree/v1/Q8_0", "hf:Org/Repo@v1:Q8_0"),
        ("https://huggingface.co/Org/Repo/blob/main/Q8_0/m.gguf", "hf:Org/Repo:Q8_0/m.gguf"),
        ("https://hf.co/Org/Repo/resolve/refs%2Fpr%2F3/m.gguf?download=true", "hf:Org/Repo@refs/pr/3:m.gguf"),
        ("https://huggingface.co/Org/Repo?show_file_info=m.gguf", "hf:Org/Repo:m.gguf"),
        ("https://huggingface.co/Org/Repo/blob/main/config.json", "hf:Org/Repo"),
    ],
)
def test_what_people_copy_from_the_hub_is_an_hf_name(typed, name):
    assert read_document(f"weights: '{typed}'".encode(), "m").weights == name
    assert checked_document({"weights": typed}).weights == name


@pytest.mark.parametrize(
    "path",
    [
        "models/m.gguf",
        "blobs/sha256-1f",
        "models/llama3:8b",
        "https://example.com/a/b",
        "https://hf.co/a/b/resolve/main/m.bin",
    ],
)
def test_what_may_be_a_path_or_another_host_stays_in_a_nodes_file(path):
    assert read_document(f"weights: {path}".encode(), "m").weights == path


def test_a_declaration_has_no_relative_path_so_a_bare_name_is_on_the_hub():
    assert checked_document({"weights": "Org/Repo", "engine": "vllm"}).weights == "hf:Org/Repo"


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
        choose_files(
            parse_reference("hf:a/b", Layout.GGUF), COMMIT, [HubFile(path, 1, "a" * 64)], lambda _: None
        )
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
        ("hf:a/b", EXPIRED_TOKEN, Forbidden, "does not accept HF_TOKEN, which is wrong or has expired"),
        ("hf:a/typo", "", Forbidden, "has no a/typo to show; check the name"),
        ("hf:a/b@nope", "hf_right", BadRequest, "no such revision"),
    ]:
        with pytest.raises(kind, match=error) as caught:
            pin_of(name, token)
        assert "hf_" not in str(caught.value)
    monkeypatch.setenv("HF_ENDPOINT", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match=r"the connection to the hub at 127\.0\.0\.1"):
        pin_of("hf:a/b")


def test_a_short_rate_limit_is_waited_out_and_a_long_one_says_how_long(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    commit, reference = hub.publish("a/b", {"m.gguf": b"GGUF"}), parse_reference("hf:a/b", Layout.GGUF)
    hub.rate_limits.append(1)
    assert resolve(reference, 5).commit == commit
    hub.rate_limits += [55, 55]
    with pytest.raises(OverLimit, match="asks to wait 55 s") as caught:
        resolve(reference, 5)
    assert caught.value.retry_after == 55 and len(hub.rate_limits) == 1


@pytest.mark.parametrize(
    ("pinned", "is_kept"), [("x/M-Q8_0-00001-of-00001.gguf", True), ("draft-m-Q8_0.gguf", False)]
)
def test_a_saved_pin_of_a_file_with_only_a_similar_name_is_resolved_again(config, pinned, is_kept):  # noqa: F811
    reference = parse_reference("hf:a/b/m-Q8_0.gguf", Layout.GGUF)
    (pins := OwnPins(config)).add(
        reference, pin := Pin("a/b", COMMIT, (HubFile(pinned, 1, "a" * 64),), pinned)
    )
    pins.save(may_forget=False)
    assert OwnPins(config).want(reference) == (pin if is_kept else reference)
