"""From what is protected and what is given, to Landlock's rules."""

from pathlib import Path

import pytest

from hostler_node.sandbox.given_paths import given_paths
from hostler_node.sandbox.landlock import FileAccess
from hostler_node.sandbox.policy import SandboxPolicy


def access(policy, path):
    """As Landlock decides it: the most that the path or any folder above it is granted."""
    grants = policy.grants()
    return max(
        (FileAccess(level) for granted, level in grants if path.is_relative_to(granted)),
        default=FileAccess.NONE,
    )


@pytest.fixture
def home(tmp_path):
    for name in (
        "app/config.yaml",
        "app/notes/a.md",
        "app/store/db",
        "app/store/mine/a",
        "data/x.db",
        "m.gguf",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path.resolve()


def test_a_given_folder_is_writable_around_what_is_protected_in_it(home):
    policy = SandboxPolicy()
    policy.seal(home / "app/config.yaml", FileAccess.NONE)
    policy.allow(home, FileAccess.WRITE)
    assert [access(policy, home / name) for name in ("app/notes/new", "data", "m.gguf")] == [
        FileAccess.WRITE
    ] * 3
    assert [access(policy, home / name) for name in ("app/config.yaml", "app/new", "app")] == [
        FileAccess.NONE
    ] * 3


@pytest.mark.parametrize(
    ("protect", "itself", "beneath"),
    [
        (SandboxPolicy.withhold, FileAccess.WRITE, FileAccess.WRITE),
        (SandboxPolicy.fix, FileAccess.NONE, FileAccess.WRITE),
        (SandboxPolicy.seal, FileAccess.NONE, FileAccess.NONE),
    ],
)
def test_naming_a_protected_path_opens_it_only_as_far_as_its_protection_allows(
    home, protect, itself, beneath
):
    policy = SandboxPolicy()
    protect(policy, home / "app/store", FileAccess.NONE)
    policy.allow(home / "app/store", FileAccess.WRITE)
    policy.allow(home / "app/store/mine", FileAccess.WRITE)
    assert [access(policy, home / "app/store" / name) for name in ("db", "mine/a")] == [itself, beneath]


def test_a_link_neither_opens_what_is_protected_nor_can_be_replaced(home):
    (home / "data/config.yaml").symlink_to(home / "app/config.yaml")
    (home / "app/notes/shortcut").symlink_to(home / "app/config.yaml")
    policy = SandboxPolicy()
    policy.seal(home / "data/config.yaml", FileAccess.NONE)
    for given in ("data", "app/notes/shortcut"):
        policy.allow(home / given, FileAccess.WRITE)
    assert (access(policy, home / "app/config.yaml"), access(policy, home / "data")) == (
        FileAccess.NONE,
        FileAccess.READ,
    )


@pytest.mark.parametrize(
    "word",
    [
        "{}/data",
        "--root={}/data",
        "data",
        "./data/x.db",
        "{}/data/new.db",
        "sqlite:///{}/data/x.db",
        "sqlite:///data/x.db",
        "file://{}/data",
        "/absent/a,{}/data",
        "cd '{}/data' && run",
    ],
)
def test_a_path_is_found_however_it_is_written(home, word):
    for words, env in (([word.format(home)], {}), ([], {"NAME": word.format(home)})):
        assert (home / "data", FileAccess.WRITE) in given_paths(words, env, home, ())


@pytest.mark.parametrize(
    "word", ["/mcp", "https://example.com/tmp", "/etc/passwd", "m.gguf", "-y", "a.b", "/bin/sh"]
)
def test_other_words_give_nothing_to_write(home, word):
    found = given_paths([word], {"PATH": str(home)}, home, ())
    assert not [path for path, level in found if level is FileAccess.WRITE and Path(path).exists()]
