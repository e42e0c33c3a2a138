"""The engine under load, on tiny models whose every token is checked against a cold, lone run."""

import gc
import os
import random
import stat
import subprocess
import sys
import threading
import time
from array import array
from contextlib import closing

import anyio
import pytest

from apollia_core import Optimisations, Runtime, Stats, TokenStream
from apollia_core.engine import drafting, loading
from apollia_core.engine.cache import disk as disk_cache
from apollia_core.engine.cache import open_cache
from apollia_core.engine.job import Job
from apollia_core.engine.scheduler import Scheduler
from apollia_core.errors import BackendError, ModelLoadError
from apollia_core.grammar.compiler import Grammars
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from tests.engine.random_models import ARCHITECTURES, ask, letters, regret, write_model

pytestmark = pytest.mark.anyio
TOLERANCE = 0.1  # Logits spread over about 15.


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.002)


@pytest.fixture
def slow_passes(monkeypatch):
    decode = Context.decode
    monkeypatch.setattr(Context, "decode", lambda *given: time.sleep(0.02) or decode(*given) + 0.02)


async def test_the_check_notices_a_reply_to_another_prompt(models):
    asked = [ask("s", letters(n, 30)) for n in range(2)]
    async with Runtime(models["llama"], threads=1) as runtime:
        replies = [r.content for r in await runtime.llm.complete_many(asked, temperature=0, max_tokens=20)]
    assert regret(models["llama"], asked, replies) < TOLERANCE < regret(models["llama"], asked, replies[::-1])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_requests_that_total_many_times_the_cache_all_get_their_own_answer(models, architecture):
    asked = [ask(letters(n % 3, 90), letters(100 + n, 5 + n)) for n in range(24)]
    async with Runtime(models[architecture], cache_tokens=512, threads=1) as runtime:
        responses = await runtime.llm.complete_many(asked, temperature=0, max_tokens=200)
        stats = runtime.stats()
    assert [response.usage.completion_tokens for response in responses] == [200] * 24
    assert regret(models[architecture], asked, [response.content for response in responses]) < TOLERANCE
    assert stats.preemptions > 0
    assert stats.active_requests == 0
    assert stats.cached_tokens > 0


async def test_more_requests_than_sequence_ids(models):
    asked = [ask(letters(0, 40), letters(n, 12)) for n in range(400)]
    async with Runtime(models["llama"], threads=1) as runtime:
        responses = await runtime.llm.complete_many(asked, temperature=0, max_tokens=4)
    assert regret(models["llama"], asked[::7], [response.content for response in responses[::7]]) < TOLERANCE
    assert sum(response.usage.cached_tokens < 40 for response in responses) == 1


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_queue_of_ten_thousand_costs_the_scheduler_time_in_proportion(models, monkeypatch, architecture):
    """One runs at a time and passes are free, so that they hide nothing. Every third is cancelled."""
    monkeypatch.setattr(Context, "decode", lambda *_: 0.01)
    monkeypatch.setattr(
        Scheduler, "_sample", lambda _, share, *__: setattr(share.job, "stop_reason", "end_turn")
    )

    def cpu_seconds(count):
        with (
            closing(Model(models[architecture])) as model,
            closing(Context(model, 256, 3, 1, threading.Lock(), own_kernels=False)) as context,
        ):
            stats, vocabulary = Stats(), Vocabulary(model)
            scheduler = Scheduler(context, open_cache(context, True), drafting.Drafter(), stats, print, print)
            prompts = (array("i", [3] * 20 + [n % 200, n // 200, 3]) for n in range(count))
            jobs = [Job(prompt, 99, vocabulary, None, None, TokenStream()) for prompt in prompts]
            start = time.thread_time()
            for job in jobs:
                scheduler.add(job)
            assert stats.queued_requests == count
            for job in jobs[::-3]:
                scheduler.remove(job)
            while scheduler.has_work:
                scheduler.step()
            assert sum(job.stop_reason == "end_turn" for job in jobs) == count * 2 // 3
            return time.thread_time() - start

    assert cpu_seconds(10_000) / 10_000 < 2.5 * cpu_seconds(500) / 500


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
async def test_a_truncated_model_is_an_error_and_the_next_load_works(models, tmp_path, architecture):
    path, whole = tmp_path / "model.gguf", models[architecture].read_bytes()
    runtime = Runtime(path, threads=1)
    for length in (0, 3, 20, 1000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelLoadError, match=r"model\.gguf"):
            await runtime.llm.complete(ask("s", "u"))
    path.write_bytes(whole)
    async with runtime:
        reply = await runtime.llm.complete(ask("s", "u"), temperature=0, max_tokens=9)
    assert regret(path, [ask("s", "u")], [reply.content]) < TOLERANCE


async def test_drafts_right_or_wrong_change_no_token(models, monkeypatch):
    monkeypatch.setattr(drafting.PassCost, "break_even", lambda *_: 0.0)
    asked, texts = [ask("s", letters(n, 60)) for n in range(3)], []
    for is_on in (False, True):
        async with Runtime(
            models["llama"], threads=1, optimisations=Optimisations(drafting=is_on)
        ) as runtime:
            responses = await runtime.llm.complete_many(asked, temperature=0.6, seed=5, max_tokens=80)
            texts.append([response.content for response in responses])
            stats = runtime.stats()
    assert texts[0] == texts[1]
    assert 0 < stats.accepted_draft_tokens < stats.drafted_tokens


def test_drafting_backs_off_when_guesses_fail_and_resumes_when_they_hold():
    drafter, guesses, tokens = drafting.Drafter(), drafting.Guesses(), array("i", [0])

    def drafted_while_reading(text):
        count = 0
        for token in text:
            count += len(drafter.draft(tokens, guesses, 0.4, 8))
            tokens.append(token)
        return count

    noise = random.Random(0).choices(range(8), k=900)
    drafted_while_reading(noise[:600])
    assert drafted_while_reading(noise[600:]) < 30
    assert drafted_while_reading(noise[:100]) > 200


@pytest.mark.usefixtures("slow_passes")
@pytest.mark.usefixtures("slow_passes")
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding"])
async def test_cancelling_frees_a_request_within_one_pass(models, phase):
    prompt = ask("s", letters(1, 1500 if phase != "decoding" else 10))
    async with Runtime(models["llama"], threads=1) as runtime:
        reached = {
            "queued": lambda: runtime.stats().queued_requests,
            "prefilling": lambda: runtime.stats().prefilled_tokens,
            "decoding": lambda: runtime.stats().generated_tokens > 3,
        }[phase]
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(lambda: runtime.llm.complete(prompt, temperature=0))
            await until(reached)
            tasks.cancel_scope.cancel()
        passes = runtime.stats().forward_passes
        await until(lambda: runtime.stats().active_requests == 0)
        assert runtime.stats().forward_passes <= passes + 1


@pytest.mark.usefixtures("slow_passes")
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
async def test_a_waiter_carries_on_when_the_request_it_waits_for_is_cancelled(models, architecture):
    first, second, replies = ask(letters(1, 900), "one"), ask(letters(1, 900), "two"), []
    async with Runtime(models[architecture], threads=1) as runtime, anyio.create_task_group() as tasks:

        async def wait():
            replies.append((await runtime.llm.complete(second, temperature=0, max_tokens=8)).content)

        async with anyio.create_task_group() as doomed:
            doomed.start_soon(runtime.llm.complete, first)
            await until(lambda: runtime.stats().prefilled_tokens)
            tasks.start_soon(wait)
            await until(lambda: runtime.stats().queued_requests)
            doomed.cancel_scope.cancel()
    assert runtime.stats().prefilled_tokens < 960
    assert regret(models[architecture], [second], replies) < TOLERANCE


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
async def test_a_slow_consumer_holds_only_its_own_request(models, monkeypatch, architecture):
    monkeypatch.setattr(loading, "UNREAD_BYTES", 16)
    async with Runtime(models[architecture], threads=1) as runtime:
        slow = runtime.llm.stream(ask("s", "slow"), temperature=0, max_tokens=300)
        text = await anext(slow)
        other = await runtime.llm.complete(ask("s", "quick"), temperature=0, max_tokens=300)
        await anyio.sleep(0.05)
        assert other.usage.completion_tokens == 300
        assert runtime.stats().active_requests == 1
        assert runtime.stats().generated_tokens < 300 + 80
        text += "".join([chunk async for chunk in slow])
    assert len(text) == 300
    assert regret(models[architecture], [ask("s", "slow")], [text]) < TOLERANCE


async def test_a_reply_ends_at_the_end_of_the_context(models):
    async with Runtime(models["llama"], context_length=100, cache_tokens=100, threads=1) as runtime:
        response = await runtime.llm.complete(ask("s", "u"), temperature=0)
    assert response.stop_reason == "max_tokens"
    assert response.usage.prompt_tokens + response.usage.completion_tokens == 100


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
async def test_a_failed_pass_fails_its_requests_and_the_next_one_works(models, monkeypatch, architecture):
    def fail(*_):
        raise BackendError("llama_decode returned -3")

    async with Runtime(models[architecture], threads=1) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(Context, "decode", fail)
            with pytest.raises(BackendError, match="returned -3"):
                await runtime.llm.complete(ask("s", "u"))
        reply = await runtime.llm.complete(ask("s", "u"), temperature=0, max_tokens=9)
    assert regret(models[architecture], [ask("s", "u")], [reply.content]) < TOLERANCE


@pytest.mark.usefixtures("slow_passes")
async def test_closing_fails_requests_in_flight(models):
    async def doomed():
        with pytest.raises(BackendError, match="closed"):
            await runtime.llm.complete(ask("s", "u"), temperature=0)

    async with anyio.create_task_group() as tasks, Runtime(models["llama"], threads=1) as runtime:
        tasks.start_soon(doomed)
        await until(lambda: runtime.stats().generated_tokens)


async def test_an_idle_engine_uses_no_cpu_and_a_dropped_one_ends(models):
    threads = set(threading.enumerate())
    runtime = Runtime(models["llama"])
    await runtime.llm.complete(ask("s", "u"), max_tokens=5)
    (engine,) = (t for t in set(threading.enumerate()) - threads if t.name == "apollia-engine")
    await anyio.sleep(0.3)
    before = time.process_time()
    await anyio.sleep(0.3)
    assert time.process_time() - before < 0.03
    del runtime
    await until(lambda: gc.collect() < 0 or not engine.is_alive())


def test_a_forked_child_is_refused_and_exit_does_not_wait_for_requests(models):
    script = f"""
import anyio, os
from apollia_core import Runtime
from apollia_core.errors import BackendError
runtime = Runtime({str(models["llama"])!r})
messages = [{{"role": "user", "content": "u"}}]
async def complete():
    return await runtime.llm.complete(messages, max_tokens=3, temperature=0)
anyio.run(complete)
if os.fork() == 0:
    try:
        anyio.run(complete)
    except BackendError as error:
        print(error)
    raise SystemExit
os.wait()
stream = runtime.blocking.stream(messages, temperature=0)
print(bool(next(stream)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True
    )
    assert "before a fork" in done.stdout
    assert done.stdout.endswith("True\n")


async def test_grammars_compile_on_one_thread_whose_errors_reach_the_caller(models, monkeypatch):
    threads = set()

    def refuse(*_):
        threads.add(threading.current_thread())
        raise BackendError("no such grammar")

    monkeypatch.setattr(Grammars, "_compile", refuse)
    async with Runtime(models["llama"], threads=1) as runtime:
        errors = await runtime.llm.complete_many([ask("s", "u")] * 8, schema={"type": "null"})
    assert [str(error) for error in errors] == ["no such grammar"] * 8
    assert [(thread.name, thread.is_alive()) for thread in threads] == [("apollia-grammar", False)]


async def test_sizes_that_cannot_work_are_refused(models, embedding_model):
    with pytest.raises(ValueError, match="exceeds cache_tokens=10"):
        Runtime(models["llama"], context_length=20, cache_tokens=10)
    for model, settings, error, cause in [
        (models["llama"], {"context_length": 9999}, ValueError, "2048 positions"),
        (models["llama"], {"cache_tokens": 10**12}, ModelLoadError, "does not fit in memory"),
        (embedding_model, {}, ModelLoadError, "cannot generate text"),
    ]:
        with pytest.raises(error, match=cause):
            async with Runtime(model, **settings):
                pass


async def restart(model, folder, user="one", system=0):
    messages = ask(letters(system, 600), user)
    async with Runtime(model, threads=1, prefix_cache_dir=folder) as runtime:
        response = await runtime.llm.complete(messages, temperature=0, max_tokens=20)
    assert regret(model, [messages], [response.content]) < TOLERANCE
    return response.usage.cached_tokens


async def test_a_new_runtime_reads_the_prefix_from_private_files(models, tmp_path):
    folder = tmp_path / "cache"
    assert await restart(models["llama"], folder) == 0
    assert await restart(models["llama"], folder, "two") > 600
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (folder, file)] == [0o700, 0o600]
    assert await restart(write_model(tmp_path / "other.gguf", "llama", seed=1), folder) == 0


@pytest.mark.parametrize("damage", ["empty", "header", "count", "token", "state", "cut", "longer"])
async def test_a_damaged_file_is_a_clean_miss(models, tmp_path, damage):
    await restart(models["llama"], tmp_path)
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    if offset := {"header": 4, "count": 8, "token": 24 + 4 * 500, "state": -9}.get(damage):
        data[offset] ^= 1
    file.write_bytes({"empty": b"", "cut": data[:-1], "longer": data + b"x"}.get(damage, data))
    assert await restart(models["llama"], tmp_path) == 0
    assert await restart(models["llama"], tmp_path) > 600


async def test_the_disk_cache_drops_its_oldest_files_to_stay_in_bounds(models, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "SIZE_LIMIT", 400_000)
    for system in range(4):
        await restart(models["llama"], tmp_path, system=system)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 400_000
    assert await restart(models["llama"], tmp_path, system=3) > 600
    assert await restart(models["llama"], tmp_path, system=0) == 0
