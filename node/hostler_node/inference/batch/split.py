"""Splits a request with several prompts, inputs or choices into requests of their own. No I/O."""

import re
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import msgspec

from hostler_common import exact_json
from hostler_common.apis.base import BatchFormat
from hostler_common.errors import BadRequest
from hostler_common.json_depth import require_few_values

MAX_CHOICES = 128  # as OpenAI's API has it
_CHOICE_KEYS = ("n_cmpl", "n")
_OPENS_WITH_AN_INPUT = re.compile(rb'\[\s*["\[{]')
_TOKEN_LIST = re.compile(rb"\[[\d,\s]*\]")


class Part(NamedTuple):
    body: bytes
    first_index: int  # of its results, among those of the whole request
    repeats_prompt: bool  # It is a further choice, so its prompt has been counted.


class Batch:
    """One request's work. The body of each part is made only when its turn comes."""

    def __init__(self, form: BatchFormat, body: bytes, *, splits_choices: bool) -> None:
        """Without `splits_choices`, the engine makes all the choices for a prompt in one request."""
        self.form = form
        self._members = members = exact_json.members(body)
        self._inputs_key = next((key for key in form.inputs if key in members), "")
        self._inputs = _inputs_in(members[self._inputs_key]) if self._inputs_key else []
        given = (self.whole_number(key) for key in _CHOICE_KEYS) if form.has_choices else ()
        self._choices = max(next(filter(None, given), 1), 1)
        if self._choices > MAX_CHOICES:
            raise BadRequest(f"n may be at most {MAX_CHOICES}; send several requests")
        self._repeats = self._choices if splits_choices else 1
        self.shared_bytes = len(body) - sum(map(len, self._inputs))  # Every part has a copy of these.

    def __len__(self) -> int:
        return max(ceil(len(self._inputs) / self.form.per_part), 1) * self._repeats

    def __iter__(self) -> Iterator[Part]:
        size, seed = self.form.per_part, self.whole_number("seed")
        for start in range(0, max(len(self._inputs), 1), size):
            for choice in range(self._repeats):
                changes: dict[str, object] = {}
                if self._inputs:
                    some = self._inputs[start : start + size]
                    is_one_text = size == 1 and exact_json.first_byte(some[0]) == b'"'
                    changes[self._inputs_key] = some[0] if is_one_text else some
                if self._repeats > 1:
                    changes |= {key: 1 for key in _CHOICE_KEYS if key in self._members}
                if choice and seed is not None and seed >= 0:
                    changes["seed"] = seed + choice  # or every choice would be the same
                body = msgspec.json.encode({**self._members, **changes})
                yield Part(body, start * self._choices + choice, choice > 0)

    def whole_number(self, key: str) -> int | None:
        """Returns a member of the request, read as leniently as engines do."""
        try:
            return msgspec.json.decode(self._members.get(key, b"null"), type=int | None, strict=False)
        except ValueError:
            return None


def _inputs_in(value: msgspec.Raw) -> list[msgspec.Raw]:
    """Returns the items of a list of inputs. A list that has a number is one input, given as tokens."""
    if not _OPENS_WITH_AN_INPUT.match(memoryview(value)):
        return []
    require_few_values(_TOKEN_LIST.sub(b"[]", memoryview(value)))
    items = msgspec.json.decode(value, type=list[msgspec.Raw])
    return [] if any(exact_json.first_byte(item).isdigit() for item in items) else items
