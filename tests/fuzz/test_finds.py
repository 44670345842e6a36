"""Inputs at which the fuzzer has found a fault, and its seeds, so that its targets stay usable."""

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import run

LONG = b"x" * 300
FINDS = {
    "a count was read or not by what else its chunk held": (
        "rewriter",
        b'\x03predicted_n"\n"choices":[]"cache_n":1\n',
    ),
    "a name too long for the disk raised": ("config", b"\0llama: {binary_path: %s}" % LONG),
    "and so did such a certificate": ("config", b"\0server: {tls: {cert_file: %s, key_file: k}}" % LONG),
    "an engine's arguments that were not UTF-8 raised": (
        "translator",
        b'\0{}\n{"choices":[{"message":{"tool_calls":[{"function":{"arguments":{"a":"\xdb"}}}]}}]}',
    ),
    "and so did a client's": (
        "translator",
        b'\0{"messages":[{"role":"a","tool_calls":[{"function":{"name":"f","arguments":{"a":"\xdb"}}}]}]}',
    ),
}


@pytest.mark.parametrize("fault", FINDS)
def test_a_find_stays_fixed(fault):
    run(*FINDS[fault])


@pytest.mark.parametrize("target", SEEDS)
def test_the_seeds_pass(target):
    for variant, data in SEEDS[target]:
        run(target, bytes([variant]) + data)
