"""Which nodes keep a declared model loaded, and in what order they change its version."""

import random
from collections import Counter
from dataclasses import replace as changed

import pytest

from hostler_common.rpc.route_pb2 import Assignment
from hostler_common.spec.document import document_of
from hostler_common.spec.versions import Stage, Version, reason_to_refuse
from hostler_master.declarations.applying import applied
from hostler_master.declarations.kept_replicas import choose_kept
from hostler_master.declarations.node_status import NodeStatus
from hostler_master.declarations.rollout import assignment_for, next_step
from hostler_master.store.declarations import Declaration

OLD, NEW = (Version(name, {}, None, 0) for name in ("old", "new"))


def status(node_id, stage=Stage.CURRENT, **facts):
    return NodeStatus(node_id, stage, **{"serving": "old", "fits": True, "has_gpu": True, **facts})


def kept_on(replicas, *statuses, kept="", away="", busy=""):
    row = Declaration("M", wanted=OLD, stable=OLD, replicas=replicas, kept_on=tuple(kept))
    by_id = {each.node_id: each for each in statuses}
    return "".join(choose_kept(row, by_id, lambda node_id: node_id in away, Counter(), busy))


@pytest.mark.parametrize(
    "worse",
    [{"is_too_large": True}, {"has_gpu": False}, {"fits": False}, {"free_bytes": -1}, {"load_error": "x"}],
)
def test_a_replica_goes_where_it_fits_best(worse):
    assert kept_on(1, status("a", **worse), status("b")) == "b"
    assert kept_on(2, status("a", **worse), status("b")) == "ab"


def test_a_kept_replica_moves_only_when_its_node_cannot_go_on():
    assert kept_on(1, status("a", fits=False), status("b", is_resident=True), kept="a") == "a"
    assert kept_on(1, status("b"), kept="a", away="a") == "a"
    assert kept_on(1, status("a", load_error="x"), status("b", load_error="y"), kept="b") == "b"
    for unable in ({"is_in_service": False}, {"is_selected": False}, {"serving": ""}, {"load_error": "x"}):
        assert kept_on(1, status("a", **unable), status("b"), kept="a") == "b"
    assert kept_on(1, status("b"), kept="a") == "b"


@pytest.mark.parametrize("in_ram", [{"has_gpu": False}, {"is_too_large": True}])
def test_a_replica_in_ram_gives_way_to_a_gpu_only_once_it_has_loaded_there(in_ram):
    loaded = {"is_loaded": True, "is_resident": True}
    poor = status("a", **in_ram, **loaded)
    assert kept_on(1, poor, status("b", fits=False), kept="a") == "a"
    assert (
        kept_on(1, poor, status("b"), kept="a")
        == kept_on(1, poor, status("b", is_resident=True), kept="ab")
        == "ab"
    )
    assert kept_on(1, poor, status("b", load_error="x"), kept="ab") == "a"
    assert kept_on(1, poor, status("b", **loaded), kept="ab") == "b"
    assert kept_on(1, poor, kept="ab", away="b") == "b"  # as a master that b is not connected to sees it


def test_a_poor_place_waits_for_a_download_and_two_models_do_not_count_on_one_room():
    arriving = status("b", Stage.DOWNLOADING, serving="")
    assert (
        kept_on(1, status("a", has_gpu=False), arriving)
        == kept_on(1, status("a", fits=False), arriving)
        == ""
    )
    assert kept_on(1, status("a", is_too_large=True), status("b", Stage.STAGED, serving="")) == ""
    assert kept_on(1, status("a"), arriving) == "a"
    assert kept_on(1, status("a"), status("b"), busy="a") == "b"


class Cluster:
    """Nodes that obey at random moments, under masters that each see only some of them."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        names = "abcde"[: draw.randint(1, 5)]
        self.loaded = {name for name in names if draw.random() < 0.6}
        self.failing = {name for name in names if draw.random() < 0.15}
        self.serving, self.stages = dict.fromkeys(names, "old"), {}
        self.views = draw.choice([[names], [names, names], [names, names[1:]]])
        self.row = Declaration("M", wanted=NEW, stable=OLD)
        self.trials = []

    def statuses(self, names):
        def stage(name):
            return self.stages.get((name, self.row.target.id), Stage.WAITING)

        return {
            name: status(name, stage(name), serving=self.serving[name], is_resident=name in self.loaded)
            for name in names
        }

    def run(self):
        for _ in range(300):
            statuses = self.statuses(self.random.choice(self.views))
            sees_all = len(statuses) == len(self.serving)
            if sees_all or self.row.is_proven:
                self.row = next_step(self.row, statuses, lambda _: True, sees_all=sees_all)
            self.obey(self.random.choice(list(self.serving)))
            assert sum(each.stage is Stage.UPDATING for each in self.statuses(self.serving).values()) <= 1

    def obey(self, name):
        place = self.statuses(name)[name]
        assignment, stage = assignment_for(self.row, place), place.stage
        if stage is Stage.UPDATING:
            self.loaded.add(name)
            stage = Stage.FAILED if name in self.failing and assignment.version == "new" else Stage.CURRENT
        elif stage is Stage.WAITING:
            stage = Stage.CURRENT if self.serving[name] == assignment.version else Stage.DOWNLOADING
        elif stage is Stage.DOWNLOADING:
            stage = Stage.STAGED
        elif stage is Stage.STAGED and assignment.switch == Assignment.NOW:
            if not self.trials:
                assert {each.stage for each in self.statuses(self.serving).values()} == {Stage.STAGED}
            self.trials.append(name)
            stage = Stage.UPDATING
        elif stage is Stage.STAGED and assignment.switch == Assignment.IF_IDLE and name not in self.loaded:
            assert "new" in self.serving.values()
            stage = Stage.CURRENT
        self.stages[name, assignment.version] = stage
        if stage is Stage.CURRENT:
            self.serving[name] = assignment.version


def test_every_rollout_downloads_first_goes_one_at_a_time_and_ends_on_one_version():
    outcomes = Counter()
    for seed in range(60):
        cluster = Cluster(seed)
        cluster.run()
        has_failed = bool(cluster.failing.intersection(cluster.trials))
        assert set(cluster.serving.values()) == {"old" if has_failed else "new"}, seed
        assert bool(cluster.row.failure) == has_failed and not (
            cluster.row.turn or cluster.row.is_rolling_out
        )
        outcomes[has_failed] += 1
    assert min(outcomes[True], outcomes[False]) > 5


def step(row, *statuses):
    return next_step(row, {each.node_id: each for each in statuses}, lambda _: False, sees_all=True)


def test_a_lone_replica_is_covered_by_a_spare_and_a_drained_node_holds_nothing_up():
    row, loaded = (
        Declaration("M", wanted=NEW, stable=OLD, replicas=1),
        status("a", Stage.STAGED, is_resident=True),
    )
    drained = status("c", Stage.FAILED, is_in_service=False)
    covered = step(row, loaded, status("b", Stage.STAGED), drained)
    assert (covered.turn, covered.spare, covered.failure) == ("b", "b", "")
    assert step(row, loaded, status("b", Stage.STAGED, has_gpu=False)).turn == "a"
    assert step(covered, loaded).turn == "a"  # b has died


def test_nodes_that_are_left_out_serve_until_another_does():
    def apply(row, nodes):
        return applied(
            row,
            1,
            document=document_of({"weights": "/w", "nodes": nodes}, ""),
            pin=None,
            now=0,
            has_replicas=True,
        )

    row, left_out = apply(apply(Declaration("M"), "a"), "b"), status("a", is_selected=False)
    arriving = status("b", Stage.DOWNLOADING, serving="")
    assert assignment_for(step(row, left_out, arriving), left_out) is None
    assert assignment_for(step(row, left_out, changed(arriving, serving="new")), left_out) == Assignment()


@pytest.mark.parametrize(
    "beyond",
    [
        {"args": ["-x"]},
        {"env": {"A": "b"}},
        {"command": ["sh"]},
        {"url": "http://h"},
        {"from_a_later_release": 1},
        *({"weights": w} for w in ("/w.gguf", "https://h/w.gguf", "a/b")),
    ],
)
def test_hub_takes_nothing_that_could_run_a_command_or_read_a_file(beyond):
    plain = {"weights": "hf:a/b", "engine": "vllm", "context": 1, "toolsets": ["dev"]}
    assert reason_to_refuse(plain, "hub") == reason_to_refuse(plain | beyond, "any") == ""
    assert next(iter(beyond)) in reason_to_refuse(plain | beyond, "hub")
    assert "set hub" in reason_to_refuse(plain, "none")
