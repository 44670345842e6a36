"""What is kept of a question in place of its text: hashes of its stems, and its vector."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from mcp_tool_router._stemmer import stem

MAX_WORDS = 64
MAX_WORD_LENGTH = 24  # a longer one is an ID or a secret, and will not be asked again
# So short that a word which is in no dictionary cannot be told from the many others with its hash.
HASH_BYTES = 4


class Imprint(NamedTuple):
    words: Mapping[str, float]  # by the hash of a stem, its weight in the question
    vector: Sequence[float] = ()
    signature: Sequence[float] = ()  # tells which embedding model gave the vector


def hashed_words(words: Mapping[str, float]) -> dict[str, float]:
    """Hashes a question's words. It is empty for filler alone, such as "and last month?"."""
    usable = (word for word in words if len(word) <= MAX_WORD_LENGTH and not word.isdigit())
    weakest_first = sorted(islice(usable, MAX_WORDS), key=words.__getitem__)
    weights = {hashed(word): words[word] for word in weakest_first}
    return weights if 1 in weights.values() else {}


@lru_cache(8192)
def hashed(word: str) -> str:
    return blake2b(stem(word).encode(errors="replace"), digest_size=HASH_BYTES).hexdigest()
