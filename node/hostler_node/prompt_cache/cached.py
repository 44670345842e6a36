"""What a slot or a file has cached, and what that is worth. No I/O."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hostler_common.apis.prefixes import Prefixes, size_of
from hostler_common.apis.token_estimate import BYTES_PER_TOKEN
from hostler_common.sizes import MB

EDITED_SHARE = 0.05  # A turn that replaces no more of a conversation's end than this still continues it.
CALL_SECONDS = 0.002  # It is what a save or a restore takes at the least.
# A disk is taken to have written this much in that time, so that it is tried, and one hiccup counts little.
ASSUMED_WRITE = 256 * MB, 0.125
USUAL_READ_RATE = 5000  # It is in tokens a second, as on a GPU.
RATE_SECONDS = 300  # A disk that was slow is tried again after this long.
MIN_TIMED_TOKENS = 32
DECAY = 0.9  # Each measurement leaves the earlier ones this much of their weight.
MAX_IGNORED_RESTORES = 3


class Prompt(NamedTuple):
    owner: str  # It is empty if the model's cache is shared.
    scope: str  # Only prompts with the same scope may use one another's cache. It includes the owner.
    prefixes: Prefixes


class Cached(NamedTuple):
    """A prompt and its reply, as an engine has read them."""

    prompt: Prompt
    prompt_tokens: int
    tokens: int  # It includes the reply.

    def tokens_shared_with(self, other: Prompt) -> int:
        ours = self.prompt.prefixes
        if other.scope != self.prompt.scope or not ours.size:
            return 0
        return self.prompt_tokens * ours.shared_with(other.prefixes) // ours.size

    def is_continued_by(self, other: Prompt) -> bool:
        """Returns whether `other` is a later turn, and not just a conversation that begins alike."""
        ours = self.prompt.prefixes
        if other.scope != self.prompt.scope:
            return False
        shared = ours.shared_with(other.prefixes)
        is_edit = shared > size_of(ours.opening_prefix) and shared >= ours.size * (1 - EDITED_SHARE)
        return is_edit or 0 < shared == ours.size


@dataclass
class Costs:
    """Learns how long one model takes to read a prompt, and to save it in place of that."""

    bytes_per_token: float
    tokens_per_byte: float = 1 / BYTES_PER_TOKEN  # It is for the text of a request.
    # It counts those in a row, by owner, so that one caller's odd requests stop nothing for the others.
    ignored_restores: Counter[str] = field(default_factory=Counter)
    _read_tokens: float = 0
    _read_seconds: float = 0
    _largest_save: int = 0
    _written: tuple[float, float] = ASSUMED_WRITE
    _written_at: float = 0

    def ignores_restores(self, owner: str) -> bool:
        return self.ignored_restores[owner] >= MAX_IGNORED_RESTORES

    def note_read(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_TIMED_TOKENS:
            self._read_tokens = self._read_tokens * DECAY + tokens
            self._read_seconds = self._read_seconds * DECAY + seconds

    def note_saved(self, tokens: int, size: int) -> None:
        if tokens >= self._largest_save:  # A file's fixed part would inflate a small one's figure.
            self._largest_save, self.bytes_per_token = tokens, size / tokens

    def note_written(self, size: int, seconds: float, now: float) -> None:
        earlier_size, earlier_seconds = self._recent_writes(now)
        self._written = earlier_size * DECAY + size, earlier_seconds * DECAY + seconds
        self._written_at = now

    def _recent_writes(self, now: float) -> tuple[float, float]:
        return self._written if now - self._written_at < RATE_SECONDS else ASSUMED_WRITE

    def file_size(self, tokens: int) -> int:
        return int(tokens * self.bytes_per_token)

    def seconds_to_read(self, tokens: int) -> float:
        return tokens * (self._read_seconds / self._read_tokens if self._read_tokens else 1 / USUAL_READ_RATE)

    def seconds_to_copy(self, tokens: int, now: float) -> float:
        written, took = self._recent_writes(now)
        return CALL_SECONDS + self.file_size(tokens) * took / max(written, 1)

    def is_worth_copying(self, cached: Cached, tokens_spared: int, now: float) -> bool:
        """Returns whether a save or a restore takes less time than reading `tokens_spared` would."""
        is_quicker = self.seconds_to_copy(cached.tokens, now) < self.seconds_to_read(tokens_spared)
        return is_quicker and not self.ignores_restores(cached.prompt.owner)
