"""Hashes a prompt's prefixes, to tell how much two prompts share without a tokenizer. No I/O.

A collision costs only speed, as an engine compares the tokens before it uses what it has cached.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

import msgspec

from hostler_common.exact_json import first_byte

BLOCK_BYTES = 1024  # Far into a long text, a block is an eighth of what came before it.
MAX_MESSAGES = 4096  # Later ones are left out.

_MODELS_TURN = re.compile(rb'"role": ?"assistant"|"type": ?"(?:function_call|custom_tool_call|reasoning)"')
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Prefixes(NamedTuple):
    """A prompt's prefixes, which end at each message and at each block within a long one."""

    chain: Sequence[int] = ()  # Each has its size above the checksum, which takes the low 32 bits.
    opening: int = 0  # The number of prefixes before the model's first reply.

    @property
    def size(self) -> int:
        return size_of(self.chain[-1]) if self.chain else 0

    @property
    def opening_prefix(self) -> int:
        """The longest prefix that every turn of the conversation has, or 0."""
        return self.chain[self.opening - 1] if self.opening else 0

    @property
    def has_replies(self) -> bool:
        return self.opening < len(self.chain)

    def shared_with(self, other: "Prefixes") -> int:
        """Returns the size of the longest prefix that both have."""
        ours, theirs = self.chain, other.chain
        count = bisect_left(range(min(len(ours), len(theirs))), True, key=lambda n: ours[n] != theirs[n])
        return size_of(ours[count - 1]) if count else 0


def size_of(prefix: int) -> int:
    return prefix >> 32


def read_prefixes(scope: str, preamble: Iterable[msgspec.Raw], turns: msgspec.Raw) -> Prefixes:
    """`turns` is a list of messages, or one text. Prompts with different scopes have no prefix in common."""
    prefixes = [crc32(scope.encode())]
    for part in filter(None, preamble):
        _append(prefixes, memoryview(part))
    opening = 0
    if first_byte(turns) == b"[" and re.match(rb"\[\s*\{", memoryview(turns)):
        for message in _messages_in(turns):
            if not opening and _MODELS_TURN.search(memoryview(message)):
                opening = len(prefixes)
            _append(prefixes, memoryview(message))
    elif turns:
        _append(prefixes, memoryview(turns))
        prefixes.pop()  # It has the closing quote, which a text that goes on would lack.
    return Prefixes(prefixes[1:], (opening or len(prefixes)) - 1)


def _messages_in(turns: msgspec.Raw) -> list[msgspec.Raw]:
    with suppress(RecursionError):  # The node refuses such a request.
        return _decode_list(turns)[:MAX_MESSAGES]
    return []


def _append(prefixes: list[int], text: memoryview) -> None:
    size, checksum, start = size_of(prefixes[-1]), prefixes[-1] & 0xFFFFFFFF, 0
    while start < len(text):
        block = text[start : start + max(BLOCK_BYTES, start // 8)]
        start += len(block)
        checksum = crc32(block, checksum)
        prefixes.append((size + start) << 32 | checksum)
