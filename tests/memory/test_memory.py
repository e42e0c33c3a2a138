import json
import sqlite3
import time
from contextlib import closing
from datetime import datetime, timedelta

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apollia_core.errors import ApolliaError, BackendNotConfigured, CorruptFile
from apollia_core.memory import Memory

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "agent.db"


@pytest.fixture
async def memory(path):
    async with Memory(path) as memory:
        yield memory


async def found(memory, query, **options):
    return [hit["content"] for hit in await memory.search(query, **options)]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_facts_and_events_outlive_the_connection(path, anyio_backend):
    async with Memory(path) as memory:
        await memory.remember("city", "Paris")
        await memory.remember("name", "Ada", source="form", confidence=0.8)
        await memory.remember("city", "Lyon")
        event = await memory.record("Moved to Lyon", task_id="t1", metadata={"by": "train"})
    async with Memory(path) as memory:
        assert await memory.recall("city") == "Lyon"
        assert await memory.recall("age") is None
        assert [fact["key"] for fact in await memory.recall_all()] == ["city", "name"]
        assert len(await memory.recall_all(limit=1)) == 1
        name = await memory.recall_entry("name")
        assert (name["value"], name["source"], name["confidence"]) == ("Ada", "form", 0.8)
        assert await found(memory, "paris") == []
        hits = {hit["source"]: hit for hit in await memory.search("lyon")}
        assert hits["semantic"]["content"] == "city Lyon"
        assert (hits["episodic"]["id"], hits["episodic"]["metadata"]) == (event, {"by": "train"})
        assert datetime.fromisoformat(hits["episodic"]["timestamp"]).tzinfo


async def test_a_less_confident_value_does_not_replace_a_fact(memory):
    assert await memory.remember("city", "Lyon", confidence=0.9) is True
    assert await memory.remember("city", "Paris", confidence=0.2) is False
    assert await memory.recall("city") == "Lyon"
    assert await found(memory, "paris") == []


async def test_an_id_replaces_and_a_batch_is_all_or_nothing(memory):
    await memory.remember("door", "a fact is not an event")
    assert await memory.record("code 1111", id="door", metadata={"floor": 1}) == "door"
    ids = await memory.record_many(["lift", {"content": "code 2222", "id": "door"}, {"content": "roof"}])
    assert ids[1] == "door"
    assert await found(memory, "code") == ["code 2222"]
    assert await memory.count(where={"floor": 1}) == 0
    with pytest.raises(ValueError, match="surrogates"):
        await memory.record_many([{"content": "code 3333", "id": "door"}, "\ud800"])
    contents = [entry["content"] for entry in await memory.get([ids[2], "absent", "door"])]
    assert contents == ["roof", "door a fact is not an event", "code 2222"]
    assert [entry["id"] for entry in await memory.get(offset=1, limit=2)] == ids[:2]
    assert await memory.count() == 4


async def test_hits_and_the_search_tool_say_where_an_entry_is_from(memory):
    await memory.remember("refunds", "30 days", source="policy.pdf")
    await memory.add_document("Refunds need a receipt.", source="faq.md", metadata={"page": 4})
    hits = {hit["kind"]: hit for hit in await memory.search("refund")}
    assert (hits["semantic"]["source"], hits["episodic"]["metadata"]["source"]) == ("policy.pdf", "faq.md")
    shown = await memory.tools()[1]("refund")
    assert all(part in shown for part in ('"policy.pdf"', '"id": "faq.md#0"', '"page": 4', '"start": 0'))
    assert "policy.pdf" not in await memory.tools(where={"page": 4})[1]("refund")


async def test_forget_takes_a_key_or_an_id(memory):
    await memory.remember("code", "secret one")
    event = await memory.record("secret two")
    await memory.record("secret three")
    for name in ("code", event, "never stored"):
        await memory.forget(name)
    assert await memory.recall("code") is None
    assert await found(memory, "secret") == ["secret three"]


async def test_expired_entries_vanish_and_are_purged(memory, path, monkeypatch):
    await memory.record("ticket one", expires_in=timedelta(minutes=1))
    await memory.remember("ticket", "two", expires_in=60)
    await memory.record("ticket three", expires_in=timedelta.max)
    assert len(await found(memory, "ticket")) == 3
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert await found(memory, "ticket") == ["ticket three"]
    assert await memory.recall("ticket") is None
    assert len((await memory.export())["episodic"]) == 1
    await memory.remember("ticket", "four", confidence=0.1)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM items").fetchone() == (2,)


async def test_namespaces_are_apart(memory, path):
    await memory.remember("city", "Lyon")
    async with Memory(path, namespace="other") as other:
        assert await other.recall("city") is None
        assert await found(other, "lyon") == []
        await other.forget("city")
        await other.import_data({"format_version": 1}, replace=True)
    assert await memory.recall("city") == "Lyon"


TEXTS = [
    "L'élève a un cœur d'or, à Orléans",
    "Die Straße",
    "我在北京大学读书",
    "東京タワーへ行きました",
    "서울에서 만나요",
    "मुझे हिन्दी पसंद है",
    "what's up? C++ AND foo-bar",
    "Order A-17 was shipped 🚚",
]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        *[(query, 0) for query in ("eleve", "ORLEANS coeur", "e\u0301le\u0300ve", "l’eleve")],
        ("strasse", 1),
        *[(query, 2) for query in ("北京", "大学", "书", "北京，读书")],
        *[(query, 3) for query in ("タワー", "ﾀﾜｰ", "東京")],
        ("서울", 4),
        ("हिन्दी", 5),
        *[(query, 6) for query in ("what's up?", "C++", "foo-bar", "AND", '"foo', "up* -")],
        *[(query, 7) for query in ("a-17", "🚚", "shipped\0")],
        *[(query, None) for query in ("京北", "", "*", "\ud800")],
    ],
)
async def test_keywords(query, expected):
    async with Memory(":memory:") as memory:
        await memory.import_data({"format_version": 1, "episodic": [{"content": text} for text in TEXTS]})
        for any_word in (True, False):
            hits = await found(memory, query, any_word=any_word)
            assert hits == ([] if expected is None else [TEXTS[expected]])


@given(st.text(), st.booleans())
async def test_any_text_is_a_query_that_finds_itself(text, any_word):
    async with Memory(":memory:") as memory:
        await memory.remember("key", text)
        assert len(await memory.search(f"key {text}", any_word=any_word)) == 1
        assert await memory.forget("key") == 1
        assert await memory.search(f"key {text}") == []


async def test_the_better_match_is_first(memory):
    for text in ("a long note that names the parcel only once", "parcel parcel", "an invoice"):
        await memory.record(text)
    first, second = await memory.search("parcel")
    assert first["content"] == "parcel parcel"
    assert first["score"] > second["score"] > 0


async def test_export_and_import(memory, tmp_path):
    await memory.record("Un café", importance=0.9, task_id="t", metadata={"n": [1]}, expires_in=3600)
    await memory.remember("city", "Lyon", source="form")
    data = json.loads(json.dumps(await memory.export()))
    async with Memory(tmp_path / "copy.db") as copy:
        await copy.remember("city", "Paris")
        assert await copy.import_data(data) == 1
        assert await copy.import_data(data) == 0
        assert await copy.recall("city") == "Paris"
        assert await copy.import_data(data, replace=True) == 2
        assert await copy.export() | {"exported_at": ""} == data | {"exported_at": ""}
        assert await found(copy, "cafe") == ["Un café"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"format_version": 2}, "format_version"),
        ({"episodic": [{"content": "fine"}, {}]}, r"episodic\[1\] lacks 'content'"),
        ({"semantic": [{"key": "k", "value": "v", "updated_at": "soon"}]}, r"semantic\[0\]"),
        ({"episodic": [{"content": "fine"}, {"content": "\ud800"}]}, "surrogates"),
        ({"procedural": [{}]}, "procedures"),
    ],
)
async def test_a_bad_import_changes_nothing(memory, data, message):
    await memory.remember("city", "Lyon")
    with pytest.raises(ValueError, match=message):
        await memory.import_data({"format_version": 1} | data, replace=True)
    assert await memory.recall("city") == "Lyon"
    assert await found(memory, "fine") == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda memory: memory.record(None), "content must be a str"),
        (lambda memory: memory.record("x", importance=float("nan")), "importance"),
        (lambda memory: memory.record("x", metadata={"when": object()}), "metadata"),
        (lambda memory: memory.record("x", expires_in=-1), "expires_in"),
        (lambda memory: memory.remember("age", 36), "value must be a str"),
        (lambda memory: memory.record("x", id=""), "id is empty"),
        (lambda memory: memory.record("x", id=7), "id must be a str"),
        (lambda memory: memory.record_many("one text"), "must be a list"),
        (lambda memory: memory.record_many(["fine", {"text": "x"}]), "event 1: it needs content"),
        (lambda memory: memory.forget(), "needs a key"),
        (lambda memory: memory.forget(where={}), "needs a key"),
        (lambda memory: memory.get(7), "must be a str"),
        (lambda memory: memory.add_document("x", source=""), "source"),
        (lambda memory: memory.add_document("x", source="a", size=10, overlap=6), "overlap"),
        (lambda memory: memory.add_document("x", source="a", metadata={"start": 1}), "its own start"),
        (lambda memory: memory.search("x", min_score="high"), "min_score"),
        (lambda memory: memory.search("x", rerank=-1), "rerank"),
        (lambda memory: memory.search("x", mode="fuzzy"), "mode"),
        (lambda memory: memory.search("x", limit=-1), "limit"),
        (lambda memory: memory.search("北" * 50_001), "50,001 terms"),
    ],
)
async def test_bad_arguments(memory, call, message):
    with pytest.raises(ValueError, match=message):
        await call(memory)
    assert await memory.count() == 0


async def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    for file in (tmp_path / "notes.txt", tmp_path / "shop.db"):
        before = file.read_bytes()
        with pytest.raises(CorruptFile, match="not a memory store"):
            await Memory(file).record("x")
        assert file.read_bytes() == before


async def test_a_newer_schema_is_refused(memory, path):
    await memory.record("x")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(CorruptFile, match="schema version 3"):
        await Memory(path).recall("x")


async def test_a_closed_memory_or_a_missing_embedder_says_so(memory):
    with pytest.raises(BackendNotConfigured, match="embedder"):
        await memory.search("x", mode="hybrid")
    await memory.aclose()
    with pytest.raises(ApolliaError, match="closed"):
        await memory.recall("x")


async def test_the_loop_runs_while_a_write_waits_for_another_connection(memory, path):
    await memory.record("first")
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(memory.record, "second")
            await anyio.sleep(0.1)
            other.execute("COMMIT")
    assert await found(memory, "second") == ["second"]


async def test_react_remembers_and_searches(path):
    from apollia_core import Runtime, ToolCall, react
    from apollia_core.testing import ScriptedBackend

    backend = ScriptedBackend(
        [
            ToolCall("1", "remember", {"key": "home", "value": "在北京 near the station"}),
            ToolCall("2", "search", {"query": "我住在北京吗?"}),
            "Done.",
        ]
    )
    async with Runtime(backends={"scripted": backend}) as runtime:
        ctx = runtime.context(memory=path)
        await react(ctx, "You remember things.", "Where do I live?", tools=ctx.memory.tools())
    assert "home: 在北京 near the station" in str(backend.requests[-1].messages[-1])
