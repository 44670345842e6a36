import zlib
from pathlib import Path

import numpy as np
import pytest

from mcp_tool_router import load_tools

EXAMPLES = Path(__file__).parents[2] / "examples"


def ranked(router, *arguments):
    return [name for name, _ in router.rank(*arguments)]


@pytest.fixture
def catalog():
    return load_tools(EXAMPLES / "tools.json")


def by_words(common=0, seed=""):
    """An embedder that gives each word a random vector, and `turnover` that of `sales`.

    Every vector has a `common` part too, which raises all cosines, as many real models do.
    """

    def embed_one(text):
        words = text.lower().replace("turnover", "sales").replace(":", " ").split()
        noise = sum(
            np.random.default_rng(zlib.crc32((seed + word).encode())).normal(size=300) for word in words
        )
        return [common, *(noise / np.linalg.norm(noise))]

    return lambda texts, *, query: list(map(embed_one, texts))
