"""The stored list of models and their public IDs, and the cluster that it is held against. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hostler_common.errors import NotFound

ModelKey = tuple[str, str]  # local ID, identity

VARIANT_MARK = "+"  # in the identity of a model whose samples equal those of an earlier one


class Offer(NamedTuple):
    identity: str  # empty while the node's file is broken, which changes nothing here
    weights: str
    settings: str = ""  # This and the next are empty for a model that is known by a name: see matching.py.
    contents: str | None = ""  # It is None while the node hashes the model's files.
    tools_digest: str = ""  # It is empty if MCP is off.


class LedgerEntry(msgspec.Struct):
    """One model in the stored document, whose fields are fixed: see `document.FORMAT`."""

    local_id: str
    identity: str
    weights: str
    ids: list[str] = []  # the public ID, then its aliases; none for a model that lost them
    holders: list[str] = []  # nodes that offered it when last seen
    leavers: list[str] = []  # nodes that offered it, and no longer do
    disabled: bool = False
    home: str = ""  # the node that takes its tool calls
    tools_digests: dict[str, str] = {}  # by node, as last reported by the home and by each holder with tools
    former_home: str = ""  # where its servers' state was left by the last move, at the next time
    moved_at: float = 0
    settings: str | None = None  # This and the next are None until a holder has reported them.
    contents: str | None = None
    provisional: str = ""  # the holder that takes its requests, although its files are still being hashed
    unverified: list[str] = []  # holders whose files have never been shown to have these contents

    @property
    def sampled_identity(self) -> str:
        return self.identity.partition(VARIANT_MARK)[0]

    @property
    def key(self) -> ModelKey:
        return self.local_id, self.identity

    def rank(self, public_id: str | None = None) -> float:
        """Returns 1 for the bare name, 2 for `name-2`, and so on."""
        if public_id is None and not self.ids:
            return float("inf")
        suffix = (public_id or self.ids[0]).removeprefix(self.local_id)
        return int(suffix[1:]) if suffix else 1


class Ledger(msgspec.Struct):
    entries: list[LedgerEntry] = msgspec.field(default_factory=list, name="records")
    drained: list[str] = []

    def find(self, public_id: str) -> LedgerEntry:
        for entry in self.entries:
            if public_id in entry.ids:
                return entry
        raise NotFound(f'model "{public_id[:200]}" was not found')


def by_local_id(entries: Iterable[LedgerEntry]) -> defaultdict[str, list[LedgerEntry]]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.local_id].append(entry)
    return grouped


@dataclass(frozen=True)
class ClusterView:
    """The cluster as one master sees it."""

    offers: Mapping[str, Mapping[str, Offer]]  # by connected node, then by local ID
    settled: bool = True  # the master has been up long enough for running nodes to have joined
    is_long_gone: Callable[[str], bool] = lambda node_id: False  # no master has had it for long
    elsewhere: Collection[str] = ()  # nodes that are connected to other masters
    stopping: Collection[str] = ()
    departed: Collection[str] = ()  # nodes that this master has seen leave

    def is_up(self, node_id: str) -> bool:
        return node_id in self.offers or node_id in self.elsewhere

    def may_yet_join(self, node_id: str) -> bool:
        return not (self.settled or self.is_up(node_id) or node_id in self.departed)

    def is_live(self, entry: LedgerEntry) -> bool:
        return any(map(self.is_up, entry.holders))
