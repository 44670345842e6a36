"""Inputs at which the fuzzer has found a fault, and its seeds, so that its targets stay usable."""

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import run

FINDS = {
    "a count was read or not by what else its chunk held": (
        "rewriter",
        b'\x03predicted_n"\n"choices":[]"cache_n":1\n',
    ),
}


@pytest.mark.parametrize("fault", FINDS)
def test_a_find_stays_fixed(fault):
    run(*FINDS[fault])


@pytest.mark.parametrize("target", SEEDS)
def test_the_seeds_pass(target):
    for variant, data in SEEDS[target]:
        run(target, bytes([variant]) + data)
