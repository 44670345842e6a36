"""Remembers which replicas of a model were sent which prefixes of prompts. No I/O."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hostler_common.apis.prefixes import Prefixes, size_of
from hostler_master.fleet.replicas import Replica

MIN_PREFIX_BYTES = 256  # A shorter one is read too soon to matter.
MAX_OPENING_PREFIXES = 48
PREFIXES_A_REPLICA = 4000
MAX_PREFIXES = 100_000


class SizedPrompt(NamedTuple):
    prefixes: Prefixes = Prefixes()
    tokens_per_byte: float = 0

    def tokens_after(self, size: int) -> int:
        return int((self.prefixes.size - size) * self.tokens_per_byte)

    @property
    def worth_remembering(self) -> list[int]:
        """The opening, which others may share, and a few near the end, where the next turn may differ."""
        chain, opening = self.prefixes
        from_end = [len(chain) - 2**power for power in range(len(chain).bit_length())]
        places = sorted({*range(min(opening, MAX_OPENING_PREFIXES)), *from_end})
        return [chain[place] for place in places if size_of(chain[place]) >= MIN_PREFIX_BYTES]


NO_PROMPT = SizedPrompt()


class PrefixIndex:
    """Takes a replica to have cached all that it was sent. At capacity, it forgets the oldest."""

    def __init__(self, replicas: Mapping[str, Replica]) -> None:
        self._replicas = replicas
        self._holders: OrderedDict[int, dict[str, int]] = OrderedDict()  # It has each node's `cache_id`.

    def add(self, replica: Replica, prefixes: Iterable[int]) -> None:
        holders, node_id = self._holders, replica.node.node_id
        for prefix in prefixes:
            holders.setdefault(prefix, {})[node_id] = replica.cache_id
            holders.move_to_end(prefix)
        while len(holders) > min(PREFIXES_A_REPLICA * len(self._replicas), MAX_PREFIXES):
            holders.popitem(last=False)

    def known(self, prompt: SizedPrompt) -> "KnownPrefixes":
        found = ((prefix, self._holders.get(prefix)) for prefix in reversed(prompt.prefixes.chain))
        return KnownPrefixes([(size_of(prefix), holders) for prefix, holders in found if holders])


class KnownPrefixes(list[tuple[int, dict[str, int]]]):
    """The size and the holders of each prefix of one prompt that some replica was sent, the longest first."""

    @property
    def holders_of_longest(self) -> Iterable[str]:
        return self[0][1] if self else ()

    def cached_on(self, replica: Replica) -> int:
        """Returns the size of the longest that the replica has."""
        node_id, cache_id = replica.node.node_id, replica.cache_id
        for size, holders in self:
            if holders.get(node_id) == cache_id:
                return size
        return 0
