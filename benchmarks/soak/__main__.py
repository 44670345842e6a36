"""Mixed traffic on two masters and five nodes, under seeded faults. Exits with 1 if a promise is broken.

    python -m benchmarks.soak --seed 1 --minutes 10 --postgres /usr/lib/postgresql/15/bin

Needs Linux, root, iproute2 and PostgreSQL. The seed fixes the faults and the requests,
but not how they interleave.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import clients
from benchmarks.report import command_line, print_table
from benchmarks.rig import new_fleet, process_of
from benchmarks.soak import network
from benchmarks.soak.changes import Changes
from benchmarks.soak.cluster import DECLARED, MEANINGS, TOOL_MODELS, UNLOADABLE, Cluster
from benchmarks.soak.conversations import ConversationWatch
from benchmarks.soak.faults import Faults
from benchmarks.soak.greedy import Greedy
from benchmarks.soak.memory import MemoryWatch, comparable_sizes
from benchmarks.soak.model_faults import ModelFaults
from benchmarks.soak.notes import NoteWatch
from benchmarks.soak.traffic import FORBIDDEN, Traffic
from benchmarks.soak.watches import DeviceWatch, SecretWatch, repeating
from benchmarks.soak.wire import WireWatch
from hostler_master.status.history import MAX_RECORDS
from tests.support.postgres import Postgres
from tests.support.processes import until

LOG_LINES = 10
MAX_GROWTH_MB = 8
IDLE = {"leases": 0, "active": 0, "queued": 0}
MIN_RIGHT_SHARE = 0.5  # or refusing everything would pass


def rounds(kinds, rng):
    """The faults in shuffled rounds, so that a long run misses none."""
    while True:
        yield from rng.sample(kinds, len(kinds))


def strike(faults, rng, seconds, struck, at_least=1):
    deadline = time.monotonic() + seconds
    for count, fault in enumerate(faults, 1):
        print(time.strftime("%X"), fault.__name__, file=sys.stderr)
        fault()
        struck[fault.__name__] += 1
        time.sleep(rng.uniform(0, 2))
        if count >= at_least and time.monotonic() > deadline:
            return


def await_recovery(cluster):
    """Returns once every replica has its first ID and has been loaded, and every model has served."""
    master = cluster.master
    try:
        until(lambda: cluster.has_rolled_out(replicas=0), 120)
        until(cluster.has_first_ids, 60)
    except AssertionError as error:
        error.add_note(f"IDs at first: {cluster.first_ids}\nIDs now: {master.ids()}\nNodes: {master.nodes()}")
        raise
    for replica, model in cluster.first_ids.items():
        where = {"model": model, "node_id": replica.partition("/")[0]}
        if model != UNLOADABLE:
            until(lambda where=where: master.admin("load", **where).is_success, 60)
    for model in MEANINGS:
        until(lambda model=model: master.chat(model).is_success, 60)
    for model, prefix in TOOL_MODELS.items():
        until(lambda model=model, prefix=prefix: master.try_call(model, f"{prefix}echo").is_success, 60)


def warm_up(cluster):
    """What a master takes once is no leak: 12 MB for the hub's client, and 10 MB for a full history."""
    listing = replace(clients.tool_listing("/router/mcp?model=dev", 1), proof=b'"result"')
    for master in cluster.masters:
        cluster.publish()
        cluster.declare(master, replicas=0).raise_for_status()
        sent = 0
        while sent < MAX_RECORDS:
            sent += clients.drive(master.url, [listing], 8, 1).rate
    await_recovery(cluster)


def bring_to_rest(cluster):
    """Returns once every model has served and been unloaded, and no lease is left."""
    master = cluster.master
    await_recovery(cluster)
    for name in cluster.nodes:
        master.admin("unload", node_id=name).raise_for_status()
    for master in cluster.masters:
        until(lambda master=master: len(master.nodes(**IDLE)) == len(cluster.nodes), 60)
        master.reconnect()
    time.sleep(3)  # for idle connections to close


def observed_states(cluster):
    held = Counter()
    for router in cluster.routers:
        sockets = process_of(router).net_connections()
        pooled = sum(each.raddr[1:] == (cluster.store.port,) for each in sockets)  # their number varies
        held[f"descriptors of {router.name}"] = process_of(router).num_fds() - pooled
        held[f"children of {router.name}"] = len(process_of(router).children(recursive=True))
    return held


def leaks(cluster, before):
    """A connection that a fault has cut may linger until its keepalive fails."""
    deadline = time.monotonic() + 60
    while (extra := observed_states(cluster) - before) and time.monotonic() < deadline:
        time.sleep(1)
    return dict(extra)


def left_behind(fleet):
    """In a long run, the ID of a process that has ended may have gone to another."""
    commands = []
    for pid in fleet.survivors():
        with suppress(psutil.Error):
            commands.append(" ".join(psutil.Process(pid).cmdline()))
    return [command for command in commands if str(fleet.home) in command]


def miscounted(cluster, traffic):
    """A killed master loses what it had not saved. After the last kill, every token counts exactly once."""
    for master in cluster.masters:
        master.listed("usage")  # which saves
    wrong = {}
    for key, received in traffic.tokens_received.items():
        stored, doubt = cluster.master.used(key)[2], traffic.tokens_in_doubt[key]
        if stored > received + doubt or (key == "late" and stored != received):
            wrong[key] = f"{stored} stored, {received} received, {doubt} in doubt"
    return wrong


def partial_loads(cluster):
    starts = cluster.fleet.events("start", model=DECLARED)
    files = (Path(start["argv"][start["argv"].index("--model") + 1]).name for start in starts)
    return [
        file
        for file, start in zip(files, starts, strict=True)
        if start["weights_hash"] != cluster.versions[file]
    ]


def soak(fleet, store, seed, seconds):
    """A row of figures, and what went wrong."""
    cluster, rng, struck = Cluster(fleet, store), random.Random(seed), Counter()
    secrets, devices = SecretWatch(cluster), DeviceWatch(cluster)
    traffic = Traffic(cluster, secrets, seed)
    faults, changes = Faults(cluster, traffic, rng), Changes(cluster, traffic, secrets, rng)
    harsh = [*faults.kinds(), changes.begin_rollout, changes.begin_rollout]
    model_faults, wire = ModelFaults(cluster, traffic, secrets, rng), WireWatch(cluster)
    greedy, notes = Greedy(cluster, rng), NoteWatch(cluster, random.Random(seed))
    talks = ConversationWatch(cluster, random.Random(seed))
    mild = [*model_faults.kinds(), *changes.kinds(), *greedy.kinds()]
    of_hosts, of_models = rounds(harsh, rng), rounds(mild, rng)
    bring_to_rest(cluster)
    before, memory = observed_states(cluster), MemoryWatch(cluster.routers)
    with (
        repeating(memory.look, 1),
        repeating(devices.look, 0.5),
        repeating(secrets.look, 10),
        repeating(notes.look, 0.1),
        repeating(talks.look, 0.2),
        wire.listening(),
        traffic.running(),
    ):
        with traffic.blaming():
            faults.kill_master()
            until(lambda: notes.reads > 10, 60)
            faults.restart_tool_home()
            # The masters then live through the rest, so that their memory tells.
            strike(rounds([*harsh, faults.kill_master, faults.kill_master], rng), rng, seconds * 0.2, struck)
            await_recovery(cluster)
        warm_up(cluster)
        traffic.metered = "late"
        strike(of_models, rng, seconds * 0.3, struck, at_least=len(mild))
        halfway = comparable_sizes(cluster, greedy)
        with traffic.blaming():
            strike(of_hosts, rng, seconds * 0.3, struck)
            await_recovery(cluster)
        strike(of_models, rng, seconds * 0.2, struck)
        at_end = comparable_sizes(cluster, greedy)
    growth = [size - earlier for size, earlier in zip(at_end, halfway, strict=True)]
    wrong_usage = miscounted(cluster, traffic)
    bring_to_rest(cluster)
    leaked = leaks(cluster, before)
    for router in reversed(fleet.routers):
        router.stop()
        secrets.scan(f"the log of {router.name}", router.log)

    outcomes, runs = traffic.outcomes, Counter(event["tag"] for event in fleet.events("tool") if event["tag"])
    broken = {
        "tool calls that ran twice": [tag for tag, count in runs.items() if count > 1],
        "answered tool calls that never ran": [tag for tag in traffic.answered_tools if tag not in runs],
        "requests that passed a key's patterns": runs[FORBIDDEN]
        + len(fleet.events("request", tag=FORBIDDEN)),
        "one key against another": greedy.violations,
        "saved notes that a read lacked": sorted(notes.missing),
        "answers from another key's state, or from other weights": talks.violations,
        "no conversation was restored": not talks.restores,
        "usage": wrong_usage,
        "over-reserved devices": devices.excesses,
        "loads of a partial download": partial_loads(cluster),
        "secrets": secrets.leaks | wire.leaks,
        "the wire was not heard": not (wire.route_bytes and wire.saw_hub_token),
        "leaks": leaked,
        "processes left behind": left_behind(fleet),
        "memory growth, MB": [round(amount) for amount in growth if amount > MAX_GROWTH_MB],
        "memory peaks, MB": memory.excesses(),
        "too few right answers": outcomes["right"] < MIN_RIGHT_SHARE * outcomes.total(),
    }
    figures = {
        "seed": seed,
        "faults": struck.total() + 2,
        **{
            kind: f"{outcomes[kind]:,}"
            for kind in ("right", "refused", "clear error", "hung up", "master was down", "wrong")
        },
        "right beside another model's fault": f"{traffic.spared:,}",
        "served beside the greedy key": greedy.served_beside,
        "reads of notes": f"{notes.reads:,}",
        "turns of conversations": f"{talks.counts['turns']:,}",
        "their restores, and faults": f"{talks.restores}, {talks.counts['faults']}",
        "versions, and loads of them": f"{len(cluster.versions)}, {fleet.loads().count(DECLARED)}",
        "tokens counted exactly": traffic.tokens_received["late"],
        "fullest device": f"{devices.fullest:.0%}",
        "outputs scanned": secrets.scanned,
        "crashes whose output quoted a request": model_faults.crashes_that_quoted,
        "node route scanned, MB": f"{wire.route_bytes / 2**20:.0f}",
        "slowest, s": f"{traffic.slowest:.0f}",
        "masters and node in the second half, MB": ", ".join(f"{amount:+.1f}" for amount in growth),
        "highest rise that a router held, MB": f"{max(memory.held_rises.values()):.0f}",
        "highest rise of a router at any moment, MB": f"{max(memory.peak_rises.values()):.0f}",
        "largest child, MB": f"{max(memory.child_peaks.values()):.0f}",
    }
    return figures, traffic.violations + [f"{what}: {found}" for what, found in broken.items() if found]


def print_last_log_lines(fleet):
    """The logs are deleted with the fleet, and a failure may not come again."""
    for router in fleet.routers:
        lines = [line for line in router.log.splitlines() if "request_id=" not in line]
        print(f"The end of {router.name}'s log:", *lines[-LOG_LINES:], sep="\n  ", file=sys.stderr)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--keep", metavar="FOLDER", help="copy the logs and configs there")
    parser.add_argument(
        "--postgres", default=os.environ.get("HOSTLER_TEST_POSTGRES"), help="the folder that holds initdb"
    )
    options = parser.parse_args()
    if not options.postgres or os.geteuid() != 0:
        parser.error("run it as root, and give --postgres")
    network.isolate()
    with tempfile.TemporaryDirectory() as folder, new_fleet() as fleet:
        store = Postgres(Path(options.postgres), folder)
        store.start()
        try:
            with redirect_stdout(sys.stderr):  # the hub prints each transfer
                figures, violations = soak(fleet, store, options.seed, options.minutes * 60)
            print_table(list(figures), [figures.values()])
            print(*violations, sep="\n", file=sys.stderr)
        except AssertionError:
            print_last_log_lines(fleet)
            raise
        finally:
            store.stop()
            if options.keep:
                shutil.copytree(fleet.home, options.keep, dirs_exist_ok=True)
    sys.exit(bool(violations))


main()
