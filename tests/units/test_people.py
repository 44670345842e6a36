"""The decisions about people and their servers, with no I/O but a config's file."""

import os
import time

import pytest
from msgspec.structs import replace

from hostler_common.config.file import read_config
from hostler_common.errors import SignInNeeded
from hostler_master.accounts.directory import UNCHECKED_SECONDS, Directory
from hostler_master.accounts.person_changes import Identity, new_person
from hostler_master.oauth.client_documents import is_public
from hostler_node.tools.personal import folders
from hostler_node.tools.personal.slots import GRACE_SECONDS, Slot, Slots

OIDC = "auth:\n  oidc:\n    issuer: https://id.example.com/\n    client_id: 0123\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **environ):
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return read_config(tmp_path / "config.yaml", environ=environ)

    return read


def test_sign_on_is_read_as_users_type_it(read):
    typed = (
        "\ufeffAuth:\r\n  OIDC:\r\n    Issuer: https://ID.example.com/realms/A/.well-known/openid-configuration\r\n"
        "    clientId: 0123\r\n    groups-claim: roles\r\n    groups:\r\n      Staff:\r\n      '*':\r\n"
        "        Allow: Inference, Tools\r\n        models: '*,!billing'\r\n        tokensPerDay: 5000\r\n"
    )
    config = read(typed, HOSTLER_OIDC_CLIENT_SECRET="from-the-environment").require_config()
    oidc = config.auth.oidc
    assert (oidc.issuer, oidc.client_id, oidc.groups_claim) == (
        "https://id.example.com/realms/A",
        "0123",
        "roles",
    )
    assert oidc.groups["Staff"].allow == ["inference"] and oidc.groups["*"].allow == ["inference", "tools"]
    assert (oidc.groups["*"].models, oidc.groups["*"].tokens_per_day) == (["*", "!billing"], 5000)
    assert "from-the-environment" in config.credentials and "from-the-environment" not in repr(config)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (OIDC, "auth.oidc.groups: is missing"),
        (OIDC + "    groups: {}", "nobody could sign in"),
        (OIDC + "    groups: [staff]", "auth.oidc.groups: must hold `name: {key: value}`"),
        (OIDC + "    groups: {staff: admin}", "auth.oidc.groups.staff: must hold"),
        (OIDC + "    groups: {eng-*: {}}", "list each group"),
        (OIDC + "    groups: {a: {}, a: {}}", "appears again"),
        (
            OIDC + "    groups: {a: {model: qwen}}",
            "auth.oidc.groups.a.model: unknown key; did you mean models?",
        ),
        (OIDC + "    groups: {a: {allow: root}}", "auth.oidc.groups.a.allow[0]"),
        (OIDC + "    groups: {a: {allow: admin, models: qwen}}", "patterns would not hold it"),
        (
            OIDC + "    groups:\n      a:\n        models: !billing",
            "a.models: YAML drops a word that begins with !",
        ),
        (
            OIDC + "    groups:\n      a:\n        models:\n        - qwen*\n        - !qwen-big",
            "put the value in quotes",
        ),
        (OIDC + "    groups:\n      a:\n        models: *,!billing", "check quotes"),
        (OIDC + "    groups: {a: {}}\n    client_secret: ${SECRET}", "holds a placeholder"),
        (OIDC + "    groups: {a: {}}\n    s3cr3t-pasted: x", "auth.oidc.(line 6): unknown key"),
        (OIDC.replace("https", "http") + "    groups: {a: {}}", "auth.oidc.issuer: must start with https://"),
        ("server: {public_url: llm.example.com}", "server.public_url: must be a URL"),
        ("server: {public_url: 'https://llm.example.com/?a'}", "server.public_url: must be a URL"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_in_sign_on_is_named(read, text, problem):
    assert problem in "\n".join(map(str, read(text).problems))


def test_without_a_refresh_token_access_lasts_a_stated_time_from_the_sign_in(read):
    directory = Directory(read(OIDC + "    groups: {'*': {}}").require_config().auth)
    identity = Identity("https://id.example.com", "1", "", "", ())
    person = replace(new_person(identity, [], 100), signed_in_at=100)
    directory.update([person], [])
    assert directory.person(person.owner, 99 + UNCHECKED_SECONDS) == person
    with pytest.raises(SignInNeeded):
        directory.person(person.owner, 100 + UNCHECKED_SECONDS)


@pytest.mark.parametrize(
    ("username", "email", "name"),
    [
        ("Ann", "", "ann-2"),
        ("", "Bo.B@example.com", "bo.b"),
        ("=a/b: c", "", "a-b-c"),
        ("…", "", "user"),
        ("person", "", "person-2"),
    ],
)
def test_a_persons_name_is_plain_and_never_anothers(username, email, name):
    assert new_person(Identity("issuer", "1", username, email, ()), ["ann"], 0).name == name


def test_only_addresses_on_the_internet_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 224.0.0.1 ::1 :: fe80::1"
    )
    private += " fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::1 ::10.0.0.1"
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, ["93.184.215.14", "2606:2800:21f::1", "64:ff9b::5db8:d70e"]))


def test_slots_go_in_order_and_only_an_idle_server_that_has_started_gives_way():
    slots, admitted = Slots(lambda: 2, lambda: 100), []

    def add(used_at):
        slots.add(slot := Slot(lambda: admitted.append(used_at), lambda: None, used_at, users=1))
        return slot

    first, second, third, fourth = map(add, range(4))
    first.users = 0
    slots.note_idle(first)
    assert admitted == [0, 1] and not first.is_stopping
    fourth.users, first.is_starting = 0, False
    slots.note_idle(fourth)
    assert [each.is_stopping for each in (first, second, third, fourth)] == [True, False, False, True]
    assert admitted == [0, 1]  # The first still counts, until its process has ended.
    slots.remove(first)
    assert admitted == [0, 1, 2]


def test_a_server_that_was_just_used_keeps_its_place_for_the_next_call():
    now = 0
    slots = Slots(lambda: 1, lambda: now)
    slots.add(used := Slot(lambda: None, lambda: None, used_at=0, is_starting=False))
    slots.add(Slot(lambda: None, lambda: None, used_at=0, users=1))
    slots.stop_idle(600)
    assert not used.is_stopping
    now = GRACE_SECONDS
    slots.stop_idle(600)
    assert used.is_stopping


def test_a_removed_owners_folder_is_kept_for_its_days_and_no_other_is_touched(tmp_path):
    for owner in ("kept", "recent", "old"):
        (tmp_path / owner).mkdir()
        os.utime(tmp_path / owner, (0, 0))
    folders.set_aside(tmp_path, ["recent", "old", "unknown", ".."])
    os.utime(tmp_path / "removed-old", (0, time.time() - (folders.KEPT_DAYS + 1) * 86_400))
    folders.delete_old(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["kept", "removed-recent"]
