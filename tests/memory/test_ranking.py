import math
import random
from collections import Counter

import pytest

from apollia_core.memory import Memory
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio

NOTES = {
    "refunds": "Refunds are paid within 30 days",
    "marta": "Marta moved to Lisbon in March",
    "cpp": "The parser is written in C++ by a team of four, who also keep up its tests",
    "vitamin": "vitamin C",
    "sharp": "The client uses C#",
    "door": "The code of the door is 4471",
    "chatter": "What is it that you do, and where is it that you do it?",
    "a17": "Order A-17 has left",
    "b17": "17 boxes, order B-4",
    "colis": "Les colis de Léa sont livrés à Orléans",
    "beijing": "我在北京大学读书",
    "scattered": "北京很大，南京大，大学很多",
}


@pytest.fixture
async def memory():
    async with Memory(":memory:", embedder=WordEmbedder()) as memory:
        await memory.record_many({"id": id, "content": text} for id, text in NOTES.items())
        yield memory


async def ids(memory, query, **options):
    return [hit["id"] for hit in await memory.search(query, **options)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("How long does a refund take?", ["refunds"]),
        ("Where is Marta's home?", ["marta"]),
        ("marta’s", ["marta"]),
        ("What is it that opens the door?", ["door"]),
        ("C++", ["cpp"]),
        ("c#", ["sharp"]),
        ("C", ["vitamin"]),
        ("order A-17", ["a17", "b17"]),
        ("Où est livré le colis ?", ["colis"]),
        ("livrer", ["colis"]),
        ("livrées", ["colis"]),
        ("moving", ["marta"]),
        ("what is it", ["chatter", "cpp", "door"]),
        ("What is the weather?", []),
        ("北京大学", ["beijing", "scattered"]),
    ],
)
async def test_questions_find_their_answers(memory, query, expected):
    assert await ids(memory, query) == expected


async def test_every_word_can_be_required(memory):
    assert await ids(memory, "refund Lisbon", any_word=False) == []
    assert await ids(memory, "refund day", any_word=False) == ["refunds"]
    assert await ids(memory, "北京大学", any_word=False) == ["beijing"]


async def test_an_entry_with_all_the_words_is_favoured(memory):
    await memory.record_many(["red paint", "red door", "red wine", "red car"])
    await memory.record("zebra zebra", id="one")
    await memory.record("one zebra near red gates", id="both")
    assert (await ids(memory, "red zebra"))[:2] == ["both", "one"]


async def test_hybrid_uses_both_halves(memory):
    # To this embedder "Lisbon?" is an unknown word, and "that" is as good as any other.
    assert (await ids(memory, "Lisbon?", mode="semantic"))[0] != "marta"
    assert (await ids(memory, "Lisbon?", mode="hybrid"))[0] == "marta"
    assert await ids(memory, "that you zebra") == []
    assert (await ids(memory, "that you zebra", mode="hybrid"))[0] == "chatter"


@pytest.mark.parametrize("mode", ["keyword", "semantic", "hybrid"])
async def test_a_least_score(memory, mode):
    first, second, *_ = await memory.search("order A-17", mode=mode)
    least = (first["score"] + second["score"]) / 2
    assert await memory.search("order A-17", mode=mode, min_score=least) == [first]


async def test_scores_are_bm25_of_the_namespace_alone_through_any_changes(tmp_path):
    rng, texts = random.Random(0), {}
    words = [f"w{number}" for number in range(30)]

    def sentence():
        return rng.choices(words, [1 / rank for rank in range(1, 31)], k=rng.randrange(1, 12))

    async with Memory(tmp_path / "m.db") as memory, Memory(tmp_path / "m.db", namespace="other") as other:
        for _ in range(8):
            batch = {str(rng.randrange(900)): sentence() for _ in range(200)}
            await memory.record_many({"id": id, "content": " ".join(text)} for id, text in batch.items())
            await other.record_many(["w0 w29"] * 500)
            texts |= batch
            await memory.forget(gone := rng.sample(sorted(texts), 60))
            texts = {id: text for id, text in texts.items() if id not in gone}
        holding = Counter(word for text in texts.values() for word in set(text))
        usual = sum(map(len, texts.values())) / len(texts)

        def score(text, query):
            total = 0
            for word in query:
                rarity = math.log(1 + (len(texts) - holding[word] + 0.5) / (holding[word] + 0.5))
                total += rarity * 2.2 * text.count(word) / (text.count(word) + 0.3 + 0.9 * len(text) / usual)
            return total * (1.5 if set(query) <= set(text) else 1)

        for query in (["w0", "w1", "w29"], ["w28", "w29"], ["w3"]):
            hits = await memory.search(" ".join(query), limit=1000)
            expected = {id: score(text, query) for id, text in texts.items() if score(text, query)}
            assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(expected, rel=1e-5)
