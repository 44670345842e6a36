"""What a request costs on a replica, in the prompt tokens that could be read in that time. No I/O.

The weights were fitted to simulated agents, on other seeds than those of `benchmarks.routing`.
"""

from hostler_common.apis.prefixes import size_of
from hostler_master.fleet.prefix_index import KnownPrefixes, SizedPrompt
from hostler_master.fleet.replicas import Replica

# Reading a conversation's own turns again also delays others, and takes the room of their caches. Its opening
# counts only once: most of that is a system prompt, and replicas that lack it would otherwise stay unused.
TURN_WEIGHT = 3
RUNNING_REQUEST = 2000
WAIT_FOR_A_SLOT = 16_000  # It is for a whole round of the slots.
STILL_LOADING = 60_000
START, WEIGHTS_ON_DISK = 30_000, 4000


def cost_when_warm(prompt: SizedPrompt, known: KnownPrefixes, replica: Replica) -> int:
    others = replica.from_other_masters
    requests = replica.busy + others.requests
    wait = WAIT_FOR_A_SLOT * max(requests + 1 - replica.slots, 0) // replica.slots
    load = replica.unread_tokens + others.unread_tokens + RUNNING_REQUEST * requests + wait
    return (
        load + _cost_to_read(prompt, known.cached_on(replica)) + (0 if replica.is_loaded else STILL_LOADING)
    )


def cost_when_cold(prompt: SizedPrompt, known: KnownPrefixes, replica: Replica) -> int:
    report = replica.report
    start = 0 if report.state == "sleeping" else START + (0 if report.has_weights_in_ram else WEIGHTS_ON_DISK)
    # The node's requests may have to end before there is room.
    load = replica.node.leases * (RUNNING_REQUEST if report.fits else WAIT_FOR_A_SLOT)
    return start + load + _cost_to_read(prompt, known.cached_on(replica))


def _cost_to_read(prompt: SizedPrompt, cached: int) -> int:
    turns = prompt.tokens_after(max(cached, size_of(prompt.prefixes.opening_prefix)))
    return prompt.tokens_after(cached) + (TURN_WEIGHT - 1) * turns
