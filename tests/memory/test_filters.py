import random
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apollia_core.memory import Memory, passages
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio

METADATA = {
    "a": {"client": 7, "tags": ["red", "big"], "day": "2026-01-31", "paid": True},
    "b": {"client": 7.0, "tags": "red", "day": "2026-02-01", "paid": False},
    "c": {"client": "7", "tags": [], "day": 20260301, "paid": 1},
    "d": {"client": 2**53 + 1, "a.b\"'": None, "nested": {"client": 7}},
    "e": None,
}


@pytest.fixture
async def memory():
    async with Memory(":memory:", embedder=WordEmbedder()) as memory:
        await memory.record_many({"id": id, "content": "note", "metadata": m} for id, m in METADATA.items())
        yield memory


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, "abcde"),
        ({"client": 7}, "ab"),
        ({"client": "7"}, "c"),
        ({"client": 2**53}, ""),
        ({"client": ["7", 2**53 + 1]}, "cd"),
        ({"client": {"$in": []}}, ""),
        ({"client": {"$ne": 7}}, "cde"),
        ({"client": {"$nin": [7, "7"]}}, "de"),
        ({"client": {"$gt": 7}}, "d"),
        ({"client": {"$gte": 7, "$lt": 7.5}}, "ab"),
        ({"day": {"$gte": "2026-02-01"}}, "b"),
        ({"day": {"$lt": "2026-02"}}, "a"),
        ({"paid": True}, "a"),
        ({"paid": {"$eq": 1}}, "c"),
        ({"tags": "red"}, "ab"),
        ({"tags": "red", "paid": False}, "b"),
        ({"a.b\"'": None}, "d"),
        ({"$or": [{"tags": "big"}, {"$and": [{"client": "7"}, {"paid": 1}]}]}, "ac"),
        ({"absent": 1}, ""),
    ],
)
async def test_each_call_applies_a_filter_alike(memory, where, expected):
    assert "".join(entry["id"] for entry in await memory.get(where=where)) == expected
    assert await memory.count(where=where) == len(expected)
    for mode in ("keyword", "semantic", "hybrid"):
        hits = await memory.search("note", mode=mode, where=where)
        assert "".join(sorted(hit["id"] for hit in hits)) == expected
    if where:
        assert await memory.forget(where=where) == len(expected)
        assert await memory.count(where=where) == 0
        assert await memory.count() == len(METADATA) - len(expected)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("client = 7", "dict"),
        ({"client": {"gt": 1}}, r"\$gt"),
        ({"client": {}}, "operators"),
        ({"$not": {"client": 7}}, r"\$and"),
        ({"$or": []}, "list of conditions"),
        ({"$or": [{}]}, "dict"),
        ({"client": {"$in": 7}}, "takes a list"),
        ({"client": {"$gt": 1, "$lt": "9"}}, "bounds"),
        ({"client": {"$gt": None}}, "bounds"),
        ({"client": float("nan")}, "finite"),
        ({"client": list(range(10_001))}, "10,000 values"),
        ({"$or": [{"client": 1}] * 101}, "100 conditions"),
    ],
)
async def test_a_bad_filter_is_refused_and_forgets_nothing(memory, where, message):
    with pytest.raises(ValueError, match=message):
        await memory.forget(where=where)
    assert await memory.count() == len(METADATA)


async def test_a_filter_comes_before_the_limit_and_stays_in_its_namespace(tmp_path, monkeypatch):
    path = tmp_path / "agent.db"
    async with Memory(path, embedder=WordEmbedder()) as memory, Memory(path, namespace="other") as other:
        await other.record("parcel", metadata={"client": 7})
        await memory.record("parcel", metadata={"client": 7}, expires_in=60)
        await memory.record_many({"content": "parcel", "metadata": {"client": 1}} for _ in range(300))
        await memory.record_many({"content": f"parcel far n{n}", "metadata": {"client": 7}} for n in range(4))
        await memory.catch_up()
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        for mode in ("keyword", "semantic", "hybrid"):
            hits = await memory.search("parcel", mode=mode, where={"client": 7}, limit=3)
            assert ["far" in hit["content"] for hit in hits] == [True] * 3
        assert await memory.forget(where={"client": 7}) == 4
        assert await other.count(where={"client": 7}) == 1


async def test_a_document_becomes_passages_that_replace_its_earlier_ones(memory):
    rng = random.Random(0)
    text = "\r\n".join(f"Line {number} says {'so ' * rng.randrange(9)}much." for number in range(100))
    await memory.record("my own remark", metadata={"source": "guide.md"})
    ids = await memory.add_document(text, source="guide.md", metadata={"client": 9}, size=200, overlap=60)
    stored = await memory.get(where={"client": 9})
    assert [entry["id"] for entry in stored] == ids == [f"guide.md#{n}" for n in range(len(ids))]
    places = [(entry["metadata"]["start"], entry["metadata"]["end"]) for entry in stored]
    assert [text[start:end] for start, end in places] == [entry["content"] for entry in stored]
    assert all(entry["content"].startswith("Line") and entry["content"].endswith(".") for entry in stored)
    assert all(start < end for (_, end), (start, _) in pairwise(places))

    await memory.forget(ids[1])
    assert await memory.add_document("Shorter now.", source="guide.md") == ["guide.md#0"]
    left = [entry["content"] for entry in await memory.get(where={"source": "guide.md"})]
    assert left == ["my own remark", "Shorter now."]
    assert await memory.add_document(" ", source="guide.md") == []
    assert await memory.count(where={"source": "guide.md"}) == 1


@given(st.text("ab .\n。", max_size=200), st.integers(1, 30), st.floats(0, 0.5))
def test_passages_cover_any_text(text, size, share):
    spans = list(passages.spans(text, size, int(size * share)))
    assert all(0 < end - start <= size for start, end in spans)
    assert [end for _, end in spans] == sorted({end for _, end in spans})
    covered = {place for start, end in spans for place in range(start, end)}
    assert all(place in covered or character.isspace() for place, character in enumerate(text))
