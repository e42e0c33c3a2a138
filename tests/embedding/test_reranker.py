import anyio
import numpy as np
import pytest

from apollia_core import Runtime
from apollia_core.errors import ModelLoadError

pytestmark = pytest.mark.anyio

QUERY = "How many people live in Lyon?"
TEXTS = [
    "Lyon is well known for its restaurants.",
    "At the last census, Lyon had a population of about 520,000 inhabitants.",
]


@pytest.fixture(scope="module")
def runtime(rerank_model):
    with Runtime(rerank_model=rerank_model, threads=1) as runtime:
        yield runtime


async def test_scores_are_those_of_transformers(runtime):
    """The logits depend on BERT's second segment, which llama.cpp itself leaves out."""
    positions, scores = zip(*await runtime.llm.rerank(QUERY, TEXTS), strict=True)
    assert positions == (1, 0)
    assert np.log(np.divide(scores, np.subtract(1, scores))) == pytest.approx([8.611, -2.492], abs=0.05)
    assert await runtime.llm.rerank(QUERY, TEXTS, limit=1) == [(1, pytest.approx(scores[0]))]
    assert await runtime.llm.rerank(QUERY, []) == []


async def test_an_answer_at_the_end_of_a_long_text_counts(runtime):
    filler = "The river is calm. " * 104
    with_answer, without, empty = await runtime.reranker().score(QUERY, [filler + TEXTS[1], filler, ""])
    assert with_answer > 0.9 > 0.1 > max(without, empty)


async def test_a_query_that_is_too_long_fails_alone(runtime):
    async def too_long():
        with pytest.raises(ValueError, match="too long"):
            await runtime.llm.rerank("word " * 300, TEXTS)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(too_long)
        assert len(await runtime.llm.rerank(QUERY, TEXTS * 20)) == 40


async def test_search_reranks_before_its_limit_and_least_score(runtime):
    memory = runtime.context(memory=":memory:").memory
    await memory.record_many([*TEXTS, "Many people live for the football club of Lyon."])
    assert (await memory.search(QUERY, limit=1))[0]["content"] != TEXTS[1]
    for options in ({"limit": 1}, {"min_score": 0.99}):
        assert [hit["content"] for hit in await memory.search(QUERY, rerank=True, **options)] == [TEXTS[1]]


async def test_each_kind_of_model_is_refused_as_the_other(embedding_model, rerank_model):
    async with Runtime(embedding_model=rerank_model, rerank_model=embedding_model, threads=1) as runtime:
        with pytest.raises(ModelLoadError, match="not an embedding model"):
            await runtime.llm.embed("x")
        with pytest.raises(ModelLoadError, match="not a BERT-style cross-encoder"):
            await runtime.llm.rerank("x", ["y"])
