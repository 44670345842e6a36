"""Where requests go while nodes rejoin or stay away. The test decides the order of events."""

import asyncio

import pytest

from hostler_common.config.timings import Timings
from hostler_common.errors import NotFound, Unavailable
from hostler_master.accounts.caller import ANONYMOUS
from hostler_master.fleet.peer_masters import LONG_GONE_SECONDS
from hostler_master.routing.record import Attempt, RequestRecord
from tests.support.embedded import embedded_master


@pytest.fixture
async def master(tmp_path):
    async with embedded_master(tmp_path) as master:
        yield master


async def answered_after_the_join(master, request, node_id):
    """The request is made first, and has its chance to go wrong before the node joins."""
    task = asyncio.ensure_future(request)
    await asyncio.sleep(0)
    await master.join(node_id)
    return await task


@pytest.mark.parametrize("has_home", [False, True])
async def test_after_a_restart_tools_wait_for_their_node_when_one_without_mcp_rejoins_first(
    tmp_path, has_home
):
    async with embedded_master(tmp_path) as master:
        await master.join("off", mcp=False)
        await master.join("on")
        if has_home:
            await master.place("call_tool")
    async with embedded_master(tmp_path) as master:
        await master.join("off", mcp=False)
        handshake = asyncio.ensure_future(master.resolver.resolve("M", ANONYMOUS, tools=True))
        assert await answered_after_the_join(master, master.place("call_tool"), "on") == "on"
        assert (await handshake)[1].has_mcp


@pytest.mark.parametrize("options", [{}, {"affinity": "ann"}])
async def test_after_a_restart_a_tool_home_stays_although_its_node_rejoins_last(tmp_path, options):
    async with embedded_master(tmp_path) as master:
        for name in "abc":
            await master.join(name)
        home = await master.place("call_tool", **options)
    async with embedded_master(tmp_path) as master:
        for name in set("abc") - {home}:
            await master.join(name)
        assert await answered_after_the_join(master, master.place("call_tool", **options), home) == home


@pytest.mark.parametrize(("operation", "options"), [("infer", {}), ("load", {"node_id": "b"})])
async def test_after_a_restart_a_request_is_not_refused_for_the_node_that_rejoined_first(
    tmp_path, operation, options
):
    async with embedded_master(tmp_path) as master:
        for name in "ab":
            await master.join(name)
        await master.ledger_cache.change(lambda ledger: ledger.drained.append("a"))
    async with embedded_master(tmp_path) as master:
        await master.join("a")
        assert await answered_after_the_join(master, master.place(operation, **options), "b") == "b"


async def test_a_tool_home_that_does_not_rejoin_is_503_and_tools_turned_off_are_404(tmp_path):
    async with embedded_master(tmp_path) as master:
        await master.join("off", mcp=False)
        await master.join("on")
        await master.place("call_tool")
    async with embedded_master(tmp_path) as master:
        await master.join("off", mcp=False)
        master.now = Timings.rejoin
        with pytest.raises(Unavailable, match="node on, which is down"):
            await master.place("call_tool")
        await master.join("on", mcp=False)
        with pytest.raises(NotFound, match="is off"):
            await master.place("call_tool")


async def test_a_long_gone_node_leaves_the_listing_the_metrics_and_the_ledger(master):
    def traces():
        in_metrics = b'node="gone"' in master.metrics.render(ANONYMOUS, [], [], True)
        in_listing = "gone" in [row.node_id for row in master.status.nodes(ANONYMOUS)]
        return [in_listing, in_metrics, "gone" in master.ledger_cache.by_id["M"].holders]

    await master.join("here")
    master.registry.leave(await master.join("gone"))
    master.metrics.observe(RequestRecord("", "", "", 0, attempts=[Attempt("gone")]))
    await master.ledger_cache.caught_up()
    assert traces() == [True, True, True]
    master.now = LONG_GONE_SECONDS + 1
    await master.registry.changes.wait_until(lambda: not any(traces()), 20)
    assert traces() == [False, False, False]


async def test_a_node_that_is_missing_after_a_restart_is_down_for_an_hour_unless_another_master_has_it(
    tmp_path,
):
    def states():
        return {row.node_id: row.state for row in master.status.nodes(ANONYMOUS)}

    async with embedded_master(tmp_path) as master:
        for name in ("here", "gone", "moved"):
            await master.join(name)
    async with embedded_master(tmp_path) as master:
        assert states() == {}  # it is standalone
        await master.known_nodes.load(master.ledger_cache.by_id["M"].holders)
        await master.join("here")
        master.registry.peers.elsewhere = {"moved": False}
        assert states() == {"gone": "down", "here": "up"}
        master.now = LONG_GONE_SECONDS + 1
        assert states() == {"here": "up"}
