"""Chooses among the replicas of one model, and counts leases on them. No I/O."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice

from hostler_master.fleet.costs import cost_when_cold, cost_when_warm
from hostler_master.fleet.prefix_index import NO_PROMPT, KnownPrefixes, PrefixIndex, SizedPrompt
from hostler_master.fleet.replicas import Replica

SPILL_AFTER_SECONDS = 2
SAMPLE = 16  # replicas compared per request, so that a choice costs the same in any cluster


class Lease:
    """Counts one request against a replica, from when it is sent until its reply ends."""

    __slots__ = ("_is_released", "_slot_in", "_unread_tokens", "replica")

    def __init__(self, replica: Replica, slot_in: "Pool | None" = None) -> None:
        """`slot_in` is the replica's pool, for a request that keeps its backend busy."""
        self.replica = replica
        self._slot_in = slot_in
        self._is_released = False
        self._unread_tokens = 0
        self._count(1)

    def note_prompt(self, prompt: SizedPrompt) -> tuple[list[int], int]:
        """Returns the prefixes that are now remembered, and the tokens that count as unread for now."""
        if self._slot_in is None or not (prefixes := prompt.worth_remembering):
            return [], 0
        index = self._slot_in.prefixes
        self._unread_tokens = prompt.tokens_after(index.known(prompt).cached_on(self.replica))
        self.replica.unread_tokens += self._unread_tokens
        index.add(self.replica, prefixes)
        return prefixes, self._unread_tokens

    def note_first_token(self) -> None:
        self.replica.unread_tokens -= self._unread_tokens
        self._unread_tokens = 0

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self.note_first_token()
            self._count(-1)

    def _count(self, change: int) -> None:
        self.replica.leases += change
        self.replica.node.leases += change
        if self._slot_in is not None:
            self._slot_in.count_busy(self.replica, change)


class Pool:
    """One model's replicas on connected nodes. The registry fills it, and calls `changed` each time."""

    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}  # by node ID
        self._warm: list[Replica] | None = None
        self._turn = 0
        self._saturated_since: float | None = None
        self.prefixes = PrefixIndex(self.replicas)

    def changed(self) -> None:
        self._warm = None
        for cached in ("has_mcp", "toolsets", "shares_cache", "load_failed_after_eviction", "odd_copies"):
            vars(self).pop(cached, None)

    @cached_property
    def has_mcp(self) -> bool:
        return any(replica.mcp for replica in self.replicas.values())

    @cached_property
    def shares_cache(self) -> bool:
        return all(replica.report.shares_cache for replica in self.replicas.values())

    @cached_property
    def toolsets(self) -> list[str]:
        """The names of those that it uses. A toolset uses itself."""
        reports = (replica.report for replica in self.replicas.values() if replica.mcp)
        return sorted({name for report in reports for name in report.toolsets})

    @cached_property
    def load_failed_after_eviction(self) -> bool:
        """Whether some replica has lately evicted a model, and then failed to load."""
        return any(replica.report.load_failed_after_eviction for replica in self.replicas.values())

    @cached_property
    def odd_copies(self) -> set[Replica]:
        """The replicas of a declared model whose files or flags are not known to equal most others'.

        They take no inference. Among as many, a node's ID decides, so that all masters agree.
        """
        versions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for node_id, replica in self.replicas.items():
            if not (report := replica.report).version:
                return set()  # The ledger has told these apart.
            versions[report.version][report.contents or node_id].append(node_id)

        def precedence(nodes: list[str]) -> tuple[bool, int, str]:
            return self.replicas[nodes[0]].report.is_hashing, -len(nodes), min(nodes)

        odd = (nodes for copies in versions.values() for nodes in sorted(copies.values(), key=precedence)[1:])
        return {self.replicas[node_id] for nodes in odd for node_id in nodes}

    def count_busy(self, replica: Replica, change: int) -> None:
        was_warm = replica.is_warm
        replica.busy += change
        if replica.is_warm != was_warm:
            self._warm = None
        if replica.busy < replica.slots:
            self._saturated_since = None

    def choose(
        self, now: float, is_allowed: Callable[[Replica], bool], prompt: SizedPrompt = NO_PROMPT
    ) -> Replica | None:
        """Chooses the replica for an inference request. The first of these that exists is taken.

        1. The one that has the model and costs least, unless those have been saturated for a while.
        2. One that can load without evicting, then the quickest. One that it is too large for is last.
        3. One that is updating, or whose circuit breaker is open, when there is nothing else.
        """
        odd_copies, known = self.odd_copies, self.prefixes.known(prompt)

        def may_serve(replica: Replica) -> bool:
            return is_allowed(replica) and replica not in odd_copies

        def is_fit(replica: Replica) -> bool:
            return may_serve(replica) and not (replica.is_updating or replica.breaker.is_open(now))

        if (best := self._cheapest_warm(is_fit, prompt, known)) is None:
            return self.cheapest(is_fit, prompt=prompt) or self.cheapest(may_serve, prompt=prompt)
        return self._spill(best, now, is_fit) or best

    def _cheapest_warm(
        self, is_fit: Callable[[Replica], bool], prompt: SizedPrompt, known: KnownPrefixes
    ) -> Replica | None:
        if self._warm is None:
            self._warm = [replica for _, replica in sorted(self.replicas.items()) if replica.is_warm]
        warm = self._warm
        if len(warm) <= 1:
            return warm[0] if warm and is_fit(warm[0]) else None
        # Among equals the first wins. A conversation's opening says which that is, so all masters agree.
        self._turn += 1
        start = (prompt.prefixes.opening_prefix or self._turn) % len(warm)
        sample = warm[start : start + SAMPLE]
        sample += warm[: min(start, SAMPLE - len(sample))]
        first = sample[0]
        if (
            not (known or first.busy or first.from_other_masters.requests)
            and first.is_loaded
            and is_fit(first)
        ):
            return first
        if len(sample) < len(warm):
            holders = map(self.replicas.get, islice(known.holders_of_longest, SAMPLE))
            sample += [replica for replica in holders if replica and replica.is_warm]
        cost = partial(cost_when_warm, prompt, known)
        return min(filter(is_fit, sample), key=cost, default=None) or min(
            filter(is_fit, warm), key=cost, default=None
        )

    def cheapest(
        self, is_fit: Callable[[Replica], bool], *, tools: bool = False, prompt: SizedPrompt = NO_PROMPT
    ) -> Replica | None:
        """Returns the fit replica that is cheapest to use: loaded, else able to load without evicting."""
        known = self.prefixes.known(prompt)

        def cost(replica: Replica) -> tuple[bool, bool, bool, int, int, str]:
            failures = (replica.tool_breaker if tools else replica.breaker).failures
            report = replica.report
            must_evict_and_start = not report.fits and report.state != "sleeping"
            tokens = replica.node.leases if tools else cost_when_cold(prompt, known, replica)
            return (
                not replica.is_warm,
                report.too_large,
                must_evict_and_start,
                failures,
                tokens,
                replica.node.node_id,
            )

        return min(filter(is_fit, self.replicas.values()), key=cost, default=None)

    def _spill(self, best: Replica, now: float, is_fit: Callable[[Replica], bool]) -> Replica | None:
        if best.busy < best.slots or not best.is_loaded or len(self.replicas) == len(self._warm or ()):
            return None
        if self._saturated_since is None:
            self._saturated_since = now
        if now - self._saturated_since < SPILL_AFTER_SECONDS:
            return None
        self._saturated_since = now
        if not all(replica.is_loaded for replica in self._warm or ()):
            return None  # one load at a time

        def is_spare(replica: Replica) -> bool:
            # Extra capacity is not worth interrupting another model's work, nor is a guess worth an eviction.
            may_evict = bool(best.report.slots) and not replica.node.leases
            return is_fit(replica) and not replica.is_warm and (replica.report.fits or may_evict)

        spare = self.cheapest(is_spare)
        return spare if spare and (best.report.too_large or not spare.report.too_large) else None
