"""One request cannot hurt another, or the host."""

import gc
import os
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import gguf
import psutil
import pytest

from apollia_core import Ctx, Runtime, react
from apollia_core.bench.workloads import neighbours
from apollia_core.engine import sizes
from apollia_core.engine.cache import disk
from apollia_core.engine.cache.interface import KvCache
from apollia_core.engine.job import Job
from apollia_core.engine.scheduler import Scheduler
from apollia_core.errors import ApolliaError, BackendError, IncompleteOutput, InvalidRequest, ModelLoadError
from apollia_core.grammar import lark
from apollia_core.grammar.compiler import Grammars
from apollia_core.schemas.validation import misfit
from apollia_core.testing import ScriptedBackend
from tests.engine.random_models import TEMPLATE, ask, letters, write_model
from tests.limits.test_refusals import capped

pytestmark = pytest.mark.anyio
KEYS = [f"key{number}" for number in range(3000)]
QUICK = {"max_tokens": 5, "describe_schema": False, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = (
        f"{{% if 'Refuse' in messages[-1].content %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TEMPLATE}"
    )
    return write_model(tmp_path_factory.mktemp("neighbours") / "model.gguf", "llama", template=template)


@pytest.fixture(scope="module")
def runtime(model):
    with Runtime(model, threads=1) as runtime:
        runtime.blocking.complete(ask("s", "u"), schema=bool, max_tokens=200)
        yield runtime


def eventually(is_true):
    deadline = time.monotonic() + 10
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": neighbours.doubling(24)}, "more than 1,000,000 checks"),
        ({"schema": {"$ref": "#"}}, "refers to itself"),
        ({"schema": {"pattern": "^a{100000000}$"}}, "more than 100,000 characters"),
        ({"schema": {"pattern": "a{99999999999}"}}, "more than 100,000 characters"),
        ({"schema": {"type": "string", "pattern": "^(a{300}){300}$"}}, "dictates a string"),
        ({"schema": {"type": "string", "pattern": "^a*$", "minLength": 10**8}}, "dictates a string"),
        ({"schema": {"const": "a" * 10_001}}, "dictates a string"),
        ({"schema": {"anyOf": [{"pattern": f"^a{{{90_000 + n}}}$"} for n in range(3000)]}}, "to compile"),
        ({"stop": [f"s{n}" for n in range(1001)]}, "at most 1,000 strings"),
        ({"schema": {"pattern": "[" * 60_000}}, "regex"),
        ({"schema": {"pattern": "\\p{" * 30_000}}, "regex"),
        ({"schema": neighbours.doubling(120, lambda part: {"type": "array", "items": part})}, "nested"),
        ({"stop": "s" * 1001}, "of 1,000 characters"),
    ],
)
async def test_what_would_take_too_long_is_refused(runtime, options, cause):
    with capped(), pytest.raises(ValueError, match=cause):
        await runtime.llm.complete(ask("s", "u"), **QUICK, **options)


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": 5, "type": "object", "required": ["abcdef"]},
        {"type": "object", "properties": dict.fromkeys(KEYS, True), "required": KEYS[:1]},
        {"type": "object", "properties": dict.fromkeys(KEYS, True), "required": KEYS},
        {"type": "array", "prefixItems": [{"const": key} for key in KEYS], "minItems": 1500},
        {"type": "array", "items": {"type": "integer", "multipleOf": 999_999_937}, "minItems": 9},
        {"type": "array", "minItems": 10**8, "items": {"const": 1}},
        neighbours.doubling(
            40, lambda part: {"type": "object", "properties": {"a": part, "b": part}, "required": ["a", "b"]}
        ),
    ],
)
async def test_forced_text_stops_at_max_tokens(runtime, schema):
    with capped(), pytest.raises(IncompleteOutput, match="max_tokens"):
        await runtime.llm.complete(ask("s", "u"), schema=schema, **QUICK)


def test_checking_a_value_is_bounded():
    nested = 1
    for _ in range(40):
        nested = {"a": nested}
    with capped():
        for pattern in (neighbours.BACKTRACKING, r"^(?:(?=a)\w+\s?)+$"):
            assert misfit({"pattern": pattern}, "a" * 60 + "!")
        with pytest.raises(ValueError, match="checks"):
            misfit({"anyOf": [{"type": "object", "properties": {"a": {"$ref": "#"}}}] * 2}, nested)
        assert misfit({"type": ["object", "integer"], "properties": {"a": {"$ref": "#"}}}, nested) is None


def generated_schema(rng, depth=0):
    def inner():
        return generated_schema(rng, depth + 1)

    def number():
        return rng.choice([0, 1, 3, 70, 10**4, 10**9, 10**30, -1, 0.5, "x"])

    def pattern():
        atoms = ["a", r"\w", "(a|b)", "(?=a)", "(a+)", ".", "(", r"\1", "[^a]"]
        return "".join(rng.choice(atoms) + rng.choice(["", "+", "*", f"{{{number()}}}"]) for _ in range(3))

    keywords = {
        "type": lambda: rng.choice(["string", "integer", "array", "object", ["null", "number"], 5]),
        "pattern": pattern,
        "$ref": lambda: rng.choice(["#", "#/properties/a", "#/nowhere", "#anchor", 3]),
        "enum": lambda: [number(), "a", None],
        "required": lambda: ["a", "b"],
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minimum", "multipleOf"], number),
    }
    if depth < 3:
        keywords |= dict.fromkeys(["items", "not", "additionalProperties"], inner)
        keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
        keywords["properties"] = lambda: {"a": inner(), "b": inner()}
    return {name: keywords[name]() for name in rng.sample(list(keywords), rng.randint(1, 3))}


async def test_generated_schemas_give_a_result_or_a_typed_error(runtime):
    accepted = 0
    for seed in range(int(os.environ.get("CASES", 300))):
        schema = generated_schema(random.Random(seed))
        with capped():
            try:
                await runtime.llm.complete(ask("s", "u"), schema=schema, **QUICK | {"max_tokens": 12})
                accepted += 1
            except (ValueError, ApolliaError) as error:
                accepted += isinstance(error, IncompleteOutput)
                assert "inference failed" not in str(error), schema
    assert accepted > 50


async def test_a_slow_grammar_holds_up_no_other_and_stops_when_cancelled(runtime, monkeypatch):
    compile_, states = Grammars._compile, []

    def slow_for_one(grammars, shape, schemas):
        if "slow" in schemas:
            states.append("started")
            try:
                while True:
                    lark.Rules().reserve()
                    time.sleep(0.005)
            finally:
                states.append("stopped")
        return compile_(grammars, shape, schemas)

    async def slow():
        await runtime.llm.complete(ask("s", "u"), schema={"const": "slow"})

    monkeypatch.setattr(Grammars, "_compile", slow_for_one)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(slow)
        await anyio.to_thread.run_sync(eventually, lambda: states)
        for schema in (bool, {"const": "new"}):  # One is cached, and one is not.
            await runtime.llm.complete(ask("s", "u"), schema=schema, max_tokens=200)
        assert states == ["started"]
        tasks.cancel_scope.cancel()
    eventually(lambda: states == ["started", "stopped"])

    closing = Runtime(runtime._local._lifetime.loaded.engine._scheduler._context._model.path, threads=1)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(
            anyio.run, lambda: closing.llm.complete(ask("s", "u"), schema={"const": "slow"})
        )
        eventually(lambda: len(states) == 3)
        await closing.aclose()
        assert "closed" in str(call.exception(10))


async def test_a_grammar_has_a_time_limit(runtime, monkeypatch):
    monkeypatch.setattr(lark, "MAX_GRAMMAR_SECONDS", 0.01)
    with pytest.raises(ValueError, match="to make a grammar"):
        await runtime.llm.complete(ask("s", "u"), schema=neighbours.lookaheads(1000), **QUICK)


async def test_the_hosts_own_threads_cannot_starve_a_request(runtime):
    limiter = anyio.to_thread.current_default_thread_limiter()
    for borrower in range(int(limiter.total_tokens)):
        limiter.acquire_on_behalf_of_nowait(borrower)
    try:
        with anyio.fail_after(10):
            assert (await runtime.llm.complete(ask("s", "u"), max_tokens=1)).usage.completion_tokens == 1
    finally:
        for borrower in range(int(limiter.total_tokens)):
            limiter.release_on_behalf_of(borrower)


async def test_a_short_prompt_passes_long_ones_which_still_finish(model, monkeypatch):
    step, finished, is_open = Scheduler.step, [], threading.Event()
    monkeypatch.setattr(Scheduler, "step", lambda self: is_open.wait(0.005) and step(self))

    async def request(name, seed, length):
        await runtime.llm.complete([{"role": "user", "content": letters(seed, length)}], max_tokens=2)
        finished.append(name)

    async def stream_of_short_ones(seed):
        while finished.count("long") < 4:
            await request("short", seed + len(finished), 150)

    async with Runtime(model, threads=1, cache_tokens=4096) as runtime:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                for seed in range(4):
                    tasks.start_soon(request, "long", seed, 480)
                while runtime.stats().queued_requests < 4:
                    await anyio.sleep(0.01)
                for seed in range(1, 9):
                    tasks.start_soon(stream_of_short_ones, 10**6 * seed)
                while runtime.stats().queued_requests < 12:
                    await anyio.sleep(0.01)
                is_open.set()
    assert finished[0] == "short" and finished.count("long") == 4


async def test_the_disk_cache_is_read_off_the_engines_thread_and_saves_again(model, tmp_path, monkeypatch):
    read, readers = disk.DiskCache._read, []
    monkeypatch.setattr(
        disk.DiskCache, "_read", lambda *a: readers.append(threading.current_thread().name) or read(*a)
    )
    for _ in range(2):
        async with Runtime(model, threads=1, prefix_cache_dir=tmp_path) as runtime:
            await runtime.llm.complete(ask("s", letters(0, 300)), max_tokens=1)
    assert len(readers) == 1 and "engine" not in readers[0]
    async with Runtime(model, threads=1, prefix_cache_dir=tmp_path) as runtime:
        await runtime.llm.complete(ask("s", letters(0, 300)), max_tokens=1)
        (file,) = tmp_path.glob("*.apkv")
        file.unlink()
        await runtime.llm.complete(ask("s", letters(0, 300)), max_tokens=1)
    assert file.exists()


async def test_a_refused_conversation_loses_no_other(runtime):
    first, refused, last = await runtime.llm.complete_many(
        [ask("s", u) for u in ("a", "Refuse", "b")], max_tokens=2
    )
    assert first.content and last.content
    assert isinstance(refused, InvalidRequest) and "template" in str(refused)


async def test_refused_schemas_are_not_kept(runtime):
    tracemalloc.start()
    try:
        for number in range(20):
            with pytest.raises(ValueError):
                await runtime.llm.complete(
                    ask("s", "u"), schema={"type": 5, "title": f"{number}" + "x" * 2**20}
                )
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 5 * 2**20
    finally:
        tracemalloc.stop()


def test_dropped_contexts_and_runtimes_are_freed_at_once(tmp_path):
    def uses(ctx: Ctx) -> str:
        return ctx.deps

    def counts():
        return process.num_fds(), sum(thread.name.startswith("apollia") for thread in threading.enumerate())

    process = psutil.Process()
    gc.collect()
    descriptors, threads = counts()
    gc.disable()
    try:
        for _ in range(30):
            runtime = Runtime(backends={"script": ScriptedBackend(["Hello."] * 5)})
            for _ in range(5):
                ctx = runtime.context(memory=tmp_path / "agent.db", tools=[uses], deps="mine")
                assert runtime.blocking.run(ctx.memory.recall("city")) is None
                assert runtime.blocking.run(react(ctx, "", "Hi")) == "Hello."
            assert runtime.blocking.run(runtime.context(tools=[uses], deps="x").tools.call("uses")) == {
                "content": "x"
            }
        del runtime, ctx
        eventually(lambda: counts()[0] <= descriptors and counts()[1] <= threads)
    finally:
        gc.enable()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_every_object_works_from_any_thread_and_loop(model, embedding_model, tmp_path, loop):
    def double(number: int) -> int:
        return 2 * number

    async def use(number):
        await ctx.memory.record(f"note {number}")
        assert await ctx.memory.search("note", mode="semantic")
        assert await ctx.tools.call("double", {"number": number}) == {"content": 2 * number}
        assert await ctx.llm.embed("a") and (await ctx.llm.complete(ask("s", "u"), max_tokens=2)).content
        assert [piece async for piece in runtime.llm.stream(ask("s", "u"), max_tokens=2)]
        assert ctx.blocking.complete(ask("s", "u"), max_tokens=2).content

    with (
        Runtime(model, embedding_model=embedding_model, threads=1) as runtime,
        ThreadPoolExecutor(4) as threads,
    ):
        ctx = runtime.context(memory=tmp_path / "agent.db", tools=[double])
        for call in [threads.submit(anyio.run, use, number, backend=loop) for number in range(8)]:
            call.result(60)
        assert ctx.tools.tool_call_count() == 8


def with_flipped_bit(model, path, key, bit):
    path.write_bytes(model.read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    field = reader.fields[key]
    value = field.parts[field.data[0]].view("uint8")
    value[bit // 8 % len(value)] ^= 1 << bit % 8
    reader.data.flush()
    return path


def test_a_flipped_bit_in_the_metadata_gives_a_result_or_a_typed_error(model, tmp_path):
    with (
        pytest.raises(ModelLoadError, match="damaged"),
        Runtime(with_flipped_bit(model, tmp_path / "a.gguf", "llama.block_count", 12)),
    ):
        pass
    keys = [key for key in gguf.GGUFReader(model).fields if not key.startswith("GGUF")]
    for seed in range(int(os.environ.get("CASES", 300)) // 20):
        rng = random.Random(seed)
        path = with_flipped_bit(model, tmp_path / f"{seed}.gguf", rng.choice(keys), rng.randrange(32))
        try:
            with capped(), Runtime(path, threads=1) as runtime:
                assert runtime.blocking.complete(ask("s", "u"), max_tokens=2).usage.completion_tokens
        except (ApolliaError, ValueError) as error:
            assert str(error)


@pytest.mark.parametrize("is_cut", [True, False])
async def test_a_file_that_changes_under_a_model_is_an_error(model, tmp_path, is_cut):
    (path := tmp_path / "model.gguf").write_bytes(weights := model.read_bytes())
    async with Runtime(path, threads=1) as runtime:
        path.write_bytes(weights[:100] if is_cut else bytes(len(weights)))
        with pytest.raises(ModelLoadError, match="has changed"):
            await runtime.llm.complete(ask("s", "u"))


async def test_a_file_that_is_replaced_by_renaming_does_no_harm(model, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(model.read_bytes())
    async with Runtime(path, threads=1) as runtime:
        (other := tmp_path / "other").write_text("new")
        other.replace(path)
        assert (await runtime.llm.complete(ask("s", "u"), max_tokens=2)).content


def test_a_cache_larger_than_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr(sizes, "memory_limit", lambda: 16 << 20)
    with pytest.raises(ModelLoadError, match="does not fit"), Runtime(model, cache_tokens=100_000):
        pass


async def test_a_panic_ends_one_request_and_a_dead_engine_ends_all(model, monkeypatch):
    def panic(*_):
        raise BaseException("panic")

    async with Runtime(model, threads=1) as runtime:
        with anyio.fail_after(20):
            with monkeypatch.context() as patched, pytest.raises(BackendError, match="panic"):
                patched.setattr(Job, "sample", panic)
                await runtime.llm.complete(ask("s", "u"))
            assert (await runtime.llm.complete(ask("s", "u"), max_tokens=1)).content
            monkeypatch.setattr(Scheduler, "step", panic)
            monkeypatch.setattr(KvCache, "clear", panic)
            for _ in range(2):
                with pytest.raises(BackendError, match="engine has stopped"):
                    await runtime.llm.complete(ask("s", "u"))
