import pytest

from hostler_mcp.redaction import Redactor
from hostler_mcp.secret_values import secrets_in_arguments, secrets_in_variables


@pytest.mark.parametrize(
    ("secret", "printed"),
    [
        ('pa"ss/wörd', 'pa"ss/wörd'),
        ('pa"ss/wörd', r"pa\"ss/w\u00f6rd"),  # as JSON
        ("""pa'ss"word""", r"""pa\'ss"word"""),  # as Python's repr
        ("pa ss/word&", "pa%20ss%2Fword%26"),  # in a URL
        ("first-line\nsecond-line", "second-line"),  # output is kept a line at a time
    ],
)
def test_a_secret_is_removed_however_a_program_escapes_it(secret, printed):
    redactor = Redactor([secret])
    assert redactor.text(f"bad token {printed}.") == "bad token [redacted]."
    assert redactor.json({"causes": [{"text": printed}]}) == {"causes": [{"text": "[redacted]"}]}


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["postgresql://app:p%40ss@host/x"], "postgresql://app:[redacted]@host/x"),
        (["--dsn-file", "/etc/app"], "--dsn-file [redacted]"),
        (["--apiKey", "plain words"], "--apiKey [redacted]"),
        (["--header", "Authorization: Bearer sunshine"], "--header Authorization: Bearer [redacted]"),
        (["-e", "GITHUB_TOKEN=sunshine"], "-e GITHUB_TOKEN=[redacted]"),
        (["https://host/mcp?key=sunshine&page=2"], "https://host/mcp?key=[redacted]&page=2"),
        (["-u", "app:sunshine"], "-u app:[redacted]"),
        (["Host=db;Password=sunshine;Port=5432"], "Host=db;Password=[redacted];Port=5432"),
        (['{"token": "sunshine"}'], '{"token": "[redacted]"}'),
        (["ghp_a1B2c3D4e5F6g7H8i9J0"], "[redacted]"),
        (["-y", "@scope/server-filesystem@2025.1.14", "/srv/files"], None),
        (["--mode", "production", "--port=8080", "--auth=false", "http://localhost:8080/mcp"], None),
    ],
)
def test_secrets_are_found_in_arguments(arguments, shown):
    line = " ".join(arguments)
    assert Redactor(secrets_in_arguments(arguments)).text(line) == (shown or line)


@pytest.mark.parametrize("value", ["error", "production", "us-east-1", "Europe/Paris", "/srv/files", "8080"])
def test_an_ordinary_value_is_a_secret_only_if_its_name_says_so(value):
    for name in ("LOG_LEVEL", "NODE_ENV", "AUTHOR", "PATH", "KEYBOARD", "Accept"):
        assert not set(secrets_in_variables({name: value}))
    for name in ("API_KEY", "apikey", "PGPASSWORD", "X-Auth", "GITHUB_PAT", "clientSecret"):
        assert value in set(secrets_in_variables({name: value}))


@pytest.mark.parametrize("value", ["hunter2!", "sk-live-4471-abc", "correcthorsebatterystaple"])
def test_any_other_value_is_a_secret_under_any_name(value):
    assert value in set(secrets_in_variables({"X": value}))
