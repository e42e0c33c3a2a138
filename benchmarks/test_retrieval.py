"""Whether search is right. These need no clock."""

import pytest

from apollia_core import Runtime
from apollia_core.bench.peers.stores import bm25s_search
from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import retrieval
from apollia_core.bench.workloads.retrieval import wordnet
from apollia_core.memory import Memory


@pytest.mark.anyio
async def test_keyword_search_is_within_a_point_of_stemmed_bm25s():
    texts, queries, language = wordnet(4000, 2000)
    async with Memory(":memory:") as memory:
        await memory.record_many({"id": str(row), "content": text} for row, text in enumerate(texts))
        ours = [[int(hit["id"]) for hit in await memory.search(query, limit=1)] for query in queries]
    right, peers_right = (
        sum(found[:1] == [row] for row, found in enumerate(results))
        for results in (ours, bm25s_search(texts, queries, language))
    )
    assert right >= peers_right - len(queries) / 100 > 0


def test_with_the_default_embedder_hybrid_is_as_good_as_its_better_half():
    retrieval.run(report := Report("retrieval", Settings(quick=True, repeats=1)), reranked=0)
    keyword, semantic, hybrid = (
        report.find("WordNet", f"{OURS}, {mode}", retrieval.FIRST).median for mode in retrieval.MODES
    )
    assert hybrid >= max(keyword, semantic) and min(keyword, semantic) > 40


def test_the_default_embedder_has_768_dimensions_and_knows_french():
    with Runtime() as runtime:
        asked, near, far = runtime.blocking.embed_many(["Où est mon colis ?", "Where is my parcel?", "Soup"])
    assert len(asked) == 768 and asked @ near > asked @ far + 0.2
