"""What a program that embeds the library can count on. Each case is a process of its own."""

import subprocess
import sys

import pytest

from tests.engine.random_models import write_model

OPENING = """
import asyncio, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

def process_state():
    import logging
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, signal.set_wakeup_fd(-1), logging.root.handlers[:], sys.excepthook

before = process_state()
from apollia_core import Runtime
from apollia_core.errors import ApolliaError

runtime = Runtime(sys.argv[1], embedding_model=sys.argv[2])

def ask(text="Hi", **options):
    messages = [{"role": "user", "content": text}]
    return runtime.blocking.complete(messages, **{"temperature": 0, "max_tokens": 40} | options)

def keep_busy(call):
    def run():
        try:
            while True:
                call()
        except (ApolliaError, RuntimeError):
            pass
    threading.Thread(target=run, daemon=True).start()

def wait_for_requests(count):
    while runtime.stats().active_requests < count:
        time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory, embedding_model):
    model = write_model(tmp_path_factory.mktemp("host") / "tiny.gguf", "llama")

    def run(program):
        # Python warns of any fork in a process with threads.
        quiet = ["-W", "ignore:This process:DeprecationWarning"]
        command = [sys.executable, *quiet, "-c", OPENING + program, model, embedding_model]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    return run


def test_threads_and_a_running_loop_share_batches_and_leave_the_process_as_it_was(host):
    host("""
def caught_signals():  # Native code's handlers too. Those from 32 up are the C library's, for threads.
    if sys.platform == "linux":
        [line] = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        return int(line.split()[1], 16) % 2**31

caught = caught_signals()
with runtime:
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda n: ask(f"{n}", max_tokens=300), range(8)))
    assert [reply.usage.completion_tokens for reply in replies] == [300] * 8
    assert runtime.stats().evaluated_tokens > 2 * runtime.stats().forward_passes

    async def cell():
        pieces = runtime.blocking.stream([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=5)
        return ask().content, "".join(pieces)

    import trio
    assert all(asyncio.run(cell())) and all(trio.run(cell))
    assert len(runtime.blocking.embed("a cat")) == 384
    assert (process_state(), caught_signals()) == (before, caught)
""")


def test_a_child_forked_among_requests_is_refused_and_the_parent_goes_on(host):
    host("""
runtime.blocking.embed("a cat")
for _ in range(4):
    keep_busy(lambda: ask(max_tokens=1000))
wait_for_requests(2)
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(30)
        for call in (ask, lambda: runtime.blocking.embed("a cat")):
            try:
                sys.exit(f"the child got {call()}")
            except ApolliaError as error:
                assert "fork" in str(error), error
        runtime.close()
        sys.exit()
    assert os.wait()[1] == 0
assert ask().content
""")


@pytest.mark.parametrize("ending", ["", "runtime.close()"], ids=["no close", "close"])
def test_exit_does_not_wait_for_requests_in_flight(host, ending):
    host(f"""
unread = runtime.blocking.stream([{{"role": "user", "content": "Hi"}}], temperature=0)
next(unread)
runtime.blocking.embed("a cat")
keep_busy(lambda: runtime.blocking.embed_many(["a cat"] * 100_000))
keep_busy(lambda: asyncio.run(runtime.llm.chat("", "Hi", temperature=0)))
for _ in range(4):
    keep_busy(lambda: ask(max_tokens=2000))
wait_for_requests(4)
{ending}
""")
