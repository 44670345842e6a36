"""Which nodes keep a declared model loaded, and in what order they change its version."""

import random
from collections import Counter
from dataclasses import replace as changed

import pytest

from hostler_common.rpc.route_pb2 import Terms
from hostler_common.spec.document import document_of
from hostler_common.spec.versions import Stage, Version, reason_to_refuse
from hostler_master.declarations.applying import applied
from hostler_master.declarations.kept_replicas import choose_kept
from hostler_master.declarations.rollout import next_step, terms_for
from hostler_master.declarations.sites import Site
from hostler_master.store.declarations import Declaration

OLD, NEW = (Version(name, {}, None, 0) for name in ("old", "new"))


def site(node_id, stage=Stage.CURRENT, **facts):
    return Site(node_id, stage, **{"serving": "old", "fits": True, "has_gpu": True, **facts})


def kept_on(replicas, *sites, kept="", away="", busy=""):
    row = Declaration("M", wanted=OLD, stable=OLD, replicas=replicas, kept_on=tuple(kept))
    by_id = {each.node_id: each for each in sites}
    return "".join(choose_kept(row, by_id, lambda node_id: node_id in away, Counter(), busy))


@pytest.mark.parametrize(
    "worse",
    [{"is_too_large": True}, {"has_gpu": False}, {"fits": False}, {"free_bytes": -1}, {"load_error": "x"}],
)
def test_a_replica_goes_where_it_fits_best(worse):
    assert kept_on(1, site("a", **worse), site("b")) == "b"
    assert kept_on(2, site("a", **worse), site("b")) == "ab"


def test_a_kept_replica_moves_only_when_its_node_cannot_go_on():
    assert kept_on(1, site("a", fits=False), site("b", is_resident=True), kept="a") == "a"
    assert kept_on(1, site("b"), kept="a", away="a") == "a"
    assert kept_on(1, site("a", load_error="x"), site("b", load_error="y"), kept="b") == "b"
    for unable in ({"is_in_service": False}, {"is_selected": False}, {"serving": ""}, {"load_error": "x"}):
        assert kept_on(1, site("a", **unable), site("b"), kept="a") == "b"
    assert kept_on(1, site("b"), kept="a") == "b"


@pytest.mark.parametrize("in_ram", [{"has_gpu": False}, {"is_too_large": True}])
def test_a_replica_in_ram_gives_way_to_a_gpu_only_once_it_has_loaded_there(in_ram):
    loaded = {"is_loaded": True, "is_resident": True}
    poor = site("a", **in_ram, **loaded)
    assert kept_on(1, poor, site("b", fits=False), kept="a") == "a"
    assert (
        kept_on(1, poor, site("b"), kept="a")
        == kept_on(1, poor, site("b", is_resident=True), kept="ab")
        == "ab"
    )
    assert kept_on(1, poor, site("b", load_error="x"), kept="ab") == "a"
    assert kept_on(1, poor, site("b", **loaded), kept="ab") == "b"
    assert kept_on(1, poor, kept="ab", away="b") == "b"  # as a master that b is not connected to sees it


def test_a_poor_place_waits_for_a_download_and_two_models_do_not_count_on_one_room():
    arriving = site("b", Stage.DOWNLOADING, serving="")
    assert kept_on(1, site("a", has_gpu=False), arriving) == kept_on(1, site("a", fits=False), arriving) == ""
    assert kept_on(1, site("a", is_too_large=True), site("b", Stage.STAGED, serving="")) == ""
    assert kept_on(1, site("a"), arriving) == "a"
    assert kept_on(1, site("a"), site("b"), busy="a") == "b"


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

    def sites(self, names):
        def stage(name):
            return self.stages.get((name, self.row.target.id), Stage.WAITING)

        return {
            name: site(name, stage(name), serving=self.serving[name], is_resident=name in self.loaded)
            for name in names
        }

    def run(self):
        for _ in range(300):
            sites = self.sites(self.random.choice(self.views))
            sees_all = len(sites) == len(self.serving)
            if sees_all or self.row.is_proven:
                self.row = next_step(self.row, sites, lambda _: True, sees_all=sees_all)
            self.obey(self.random.choice(list(self.serving)))
            assert sum(each.stage is Stage.UPDATING for each in self.sites(self.serving).values()) <= 1

    def obey(self, name):
        place = self.sites(name)[name]
        terms, stage = terms_for(self.row, place), place.stage
        if stage is Stage.UPDATING:
            self.loaded.add(name)
            stage = Stage.FAILED if name in self.failing and terms.version == "new" else Stage.CURRENT
        elif stage is Stage.WAITING:
            stage = Stage.CURRENT if self.serving[name] == terms.version else Stage.DOWNLOADING
        elif stage is Stage.DOWNLOADING:
            stage = Stage.STAGED
        elif stage is Stage.STAGED and terms.switch == Terms.NOW:
            if not self.trials:
                assert {each.stage for each in self.sites(self.serving).values()} == {Stage.STAGED}
            self.trials.append(name)
            stage = Stage.UPDATING
        elif stage is Stage.STAGED and terms.switch == Terms.IF_IDLE and name not in self.loaded:
            assert "new" in self.serving.values()
            stage = Stage.CURRENT
        self.stages[name, terms.version] = stage
        if stage is Stage.CURRENT:
            self.serving[name] = terms.version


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


def step(row, *sites):
    return next_step(row, {each.node_id: each for each in sites}, lambda _: False, sees_all=True)


def test_a_lone_replica_is_covered_by_a_spare_and_a_drained_node_holds_nothing_up():
    row, loaded = (
        Declaration("M", wanted=NEW, stable=OLD, replicas=1),
        site("a", Stage.STAGED, is_resident=True),
    )
    drained = site("c", Stage.FAILED, is_in_service=False)
    covered = step(row, loaded, site("b", Stage.STAGED), drained)
    assert (covered.turn, covered.spare, covered.failure) == ("b", "b", "")
    assert step(row, loaded, site("b", Stage.STAGED, has_gpu=False)).turn == "a"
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

    row, left_out = apply(apply(Declaration("M"), "a"), "b"), site("a", is_selected=False)
    arriving = site("b", Stage.DOWNLOADING, serving="")
    assert terms_for(step(row, left_out, arriving), left_out) is None
    assert terms_for(step(row, left_out, changed(arriving, serving="new")), left_out) == Terms()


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
