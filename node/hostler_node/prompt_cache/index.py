"""Decides which saved conversations a node keeps. No I/O."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hostler_node.prompt_cache.cached import Cached, Prompt

KEPT_SECONDS = 3600  # It is counted from a file's last use.
MAX_FILES = 2000
MAX_UNUSED_OPENINGS = 32  # It is for each owner, so that a batch of single requests does not wear the disk.


@dataclass(eq=False)
class SavedConversation:
    backend: str  # It is a digest of the weights, build and settings. No other backend may be given the file.
    cached: Cached
    path: Path
    size: int
    used_at: float
    is_whole: bool = False
    was_restored: bool = False


class Index:
    """Lists the files, those being written included. Each method that drops some returns them."""

    def __init__(self) -> None:
        self.files: list[SavedConversation] = []

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def best_for(self, backend: str, prompt: Prompt) -> SavedConversation | None:
        """Returns the file that has the most of the prompt, and among equals the smallest."""
        usable = (
            file
            for file in self.files
            if file.cached.prompt.scope == prompt.scope and file.backend == backend and file.is_whole
        )
        return max(
            usable, key=lambda file: (file.cached.tokens_shared_with(prompt), -file.size), default=None
        )

    def takes(self, prompt: Prompt) -> bool:
        """Refuses a first turn if its owner has many others that nothing has followed."""
        unused = (
            file.cached.prompt.owner == prompt.owner
            and not (file.was_restored or file.cached.prompt.prefixes.has_replies)
            for file in self.files
        )
        return prompt.prefixes.has_replies or sum(unused) < MAX_UNUSED_OPENINGS

    def drop(self, files: list[SavedConversation]) -> list[SavedConversation]:
        dropped = set(files)
        self.files = [file for file in self.files if file not in dropped]
        return files

    def drop_earlier_turns(self, later: SavedConversation) -> list[SavedConversation]:
        others = (file for file in self.files if file is not later and file.is_whole)
        prompt = later.cached.prompt
        return self.drop(
            [file for file in others if file.backend == later.backend and file.cached.is_continued_by(prompt)]
        )

    def drop_expired(self, now: float) -> list[SavedConversation]:
        return self.drop([file for file in self.files if now - file.used_at > KEPT_SECONDS])

    def drop_beyond(self, room: int) -> list[SavedConversation]:
        """The owner who has the most loses their oldest, so that nobody can push all others out."""
        dropped: list[SavedConversation] = []
        while self.files and ((is_too_large := self.size > room) or len(self.files) > MAX_FILES):
            held: Counter[str] = Counter()
            for file in self.files:
                held[file.cached.prompt.owner] += file.size if is_too_large else 1
            first = min(self.files, key=lambda file: (-held[file.cached.prompt.owner], file.used_at))
            dropped += self.drop([first])
        return dropped
