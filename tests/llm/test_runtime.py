import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import apollia_core
from apollia_core import Runtime
from apollia_core.backends import Ollama
from apollia_core.errors import ApolliaError, ModelLoadError
from apollia_core.testing import ScriptedBackend
from tests.llm.test_proxy import HI, Endless


def wait_until(condition):
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_importing_the_package_loads_nothing_heavy():
    program = """
import sys, apollia_core
assert not {"numpy", "pydantic", "anyio"} & sys.modules.keys()
apollia_core.Runtime().context(), apollia_core.react
assert not {"numpy", "pydantic_core", "jsonschema"} & sys.modules.keys()
apollia_core.backends.Anthropic, apollia_core.testing
assert not {"llama_cpp", "httpx2", "anthropic", "openai", "huggingface_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_program_that_never_closes_its_runtime_can_fork_and_exit():
    program = """
import os, sys, anyio
from apollia_core import Runtime, testing

class Threaded(testing.ScriptedBackend):
    async def generate(self, request):
        await anyio.to_thread.run_sync(int)
        async for event in super().generate(request):
            yield event

runtime = Runtime(backends={"scripted": Threaded(["one", "two three"])})
runtime.blocking.chat("System", "Hi")
child = os.fork()
stream = runtime.blocking.stream([{"role": "user", "content": "Hi"}])
assert next(stream) == "two"
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)


@pytest.mark.parametrize("name", apollia_core.__all__)
def test_each_public_name_resolves(name):
    assert getattr(apollia_core, name).__name__ == name


def test_one_runtime_serves_threads_and_both_event_loops():
    with Runtime(backends={"scripted": ScriptedBackend(itertools.repeat("a b"))}) as runtime:
        calls = [
            lambda: runtime.blocking.chat("System", "Hi").content,
            lambda: runtime.blocking.complete_many([HI])[0].content,
            lambda: "".join(runtime.blocking.stream(HI)),
            lambda: anyio.run(runtime.llm.complete, HI).content,
            lambda: anyio.run(runtime.llm.complete, HI, backend="trio").content,
        ]
        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(lambda call: call(), calls * 4)) == {"a b"}
    with pytest.raises(ApolliaError, match="closed"):
        runtime.blocking.complete(HI)


def test_leaving_a_blocking_stream_stops_its_backend():
    backend = Endless([])
    with Runtime(backends={"endless": backend}) as runtime:
        stream = runtime.blocking.stream(HI)
        for _ in stream:
            assert backend.running == 1
            break
        wait_until(lambda: backend.running == 0)
        with runtime.blocking.stream(HI) as stream:
            assert next(stream) == "word "
        assert backend.running == 0


def test_closing_ends_a_blocking_call_in_progress():
    backend = Endless([])
    runtime = Runtime(backends={"endless": backend})
    with ThreadPoolExecutor() as threads:
        call = threads.submit(runtime.blocking.complete, HI)
        wait_until(lambda: backend.running)
        runtime.close()
        with pytest.raises(ApolliaError, match="closed"):
            call.result(5)


@pytest.mark.anyio
async def test_closing_closes_the_contexts_even_when_cancelled(tmp_path):
    with anyio.CancelScope() as scope:
        async with Runtime() as runtime:
            ctx = runtime.context(memory=tmp_path / "agent.db")
            await ctx.memory.remember("city", "Lyon")
            scope.cancel()
    assert ctx.closed
    await runtime.aclose()
    with pytest.raises(ApolliaError, match="closed"):
        runtime.context()


@pytest.mark.anyio
async def test_a_missing_model_fails_on_entry(tmp_path):
    with pytest.raises(ModelLoadError, match=r"absent\.gguf"):
        async with Runtime(tmp_path / "absent.gguf"):
            pass


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"backends": {"a": "ollama"}}, r"backends\['a'\]"),
        ({"backends": {"local": Ollama("qwen3")}}, "'local' is kept"),
        ({"default_backend": "openai"}, "default_backend names 'openai'"),
        ({"fallback": ["openai"]}, "fallback names 'openai'"),
        ({"fallback": "openai"}, "list of names"),
        ({"threads": 0}, "threads"),
        ({"context_length": "4k"}, "context_length"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Runtime(**arguments)
