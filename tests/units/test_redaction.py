import pytest

from hostler_node.system.redaction import Redactor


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
