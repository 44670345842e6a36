"""Tool vectors on disk, and the calibration of weak matches."""

import numpy as np
import pytest

from mcp_tool_router import ToolRouter, _stored_vectors
from mcp_tool_router.embedders import sentence_transformers_embedder, stored_embedder
from tests.ranking.conftest import by_words, ranked


def counting(embed):
    def counted(texts, *, query):
        counted.texts += texts
        return embed(texts, query=query)

    counted.texts = []
    return counted


def test_a_second_start_embeds_only_new_texts_and_ranks_alike(catalog, tmp_path):
    def start(tools, seed=""):
        embed = counting(by_words(seed=seed))
        router = ToolRouter(tools, embed=stored_embedder(embed, tmp_path / "new/vectors.db"))
        router.embed_catalog()
        return len(embed.texts), router.rank("secret sales")

    first, ranking = start(catalog)
    assert start(catalog) == (1, ranking)
    assert start([*catalog[1:], {**catalog[0], "description": "new"}])[0] == 2
    assert start(catalog, seed="another model")[0] == first and start(catalog) == (1, ranking)


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_file_that_cannot_be_used_costs_only_time(catalog, tmp_path, fault):
    (tmp_path / "vectors.db").write_text("not a database " * 100)
    file = tmp_path / ("vectors.db" if fault == "damaged" else "vectors.db/inside")
    for _ in range(2):
        embed = counting(by_words())
        assert ranked(ToolRouter(catalog, embed=stored_embedder(embed, file)), "sales")[0] == "get_sales_data"
    assert ("ping" in embed.texts) == (fault == "unwritable")


def test_the_file_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_stored_vectors, "MAX_BYTES", 100_000)
    embed = stored_embedder(by_words(), file := tmp_path / "vectors.db")
    for start in range(0, 1000, 5):
        embed([f"text{number}" for number in range(start, start + 5)], query=False)
    assert file.stat().st_size < 150_000


@pytest.mark.parametrize("common", [0, 1, 2.5])
def test_small_talk_is_no_match_however_high_a_models_cosines_are(catalog, common):
    embed = by_words(common)
    assert np.dot(*embed(["zebra", "piano"], query=True)) > common**2 - 0.3
    router = ToolRouter(catalog, embed=embed)
    assert ranked(router, "turnover")[0] == "get_sales_data" and not router.rank("lovely morning")


@pytest.mark.model
def test_a_real_model_whose_cosines_are_all_high_has_weak_matches(catalog):
    router = ToolRouter(catalog, embed=sentence_transformers_embedder("intfloat/e5-small-v2"))
    assert "get_sales_data" in ranked(router, "what was our revenue?")[:3]
    assert ranked(router, "where is my parcel?")[0] == "track_shipment"
    assert not router.rank("I love the smell of rain in the morning")
