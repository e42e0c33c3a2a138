"""Two equal times cannot be ordered, so equality is held by counting. A timing covers what counts miss."""

import statistics
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Semaphore

from apollia_core.bench.suites.loop import with_react
from apollia_core.testing import ScriptedBackend

STEPS, WINDOW = 1000, 15
LITTLE = STEPS  # bytes; a copy of the history takes sixteen for each step


def growth():
    """From step 10 to the last steps: in lines of our code run, and in the most bytes held during a step."""
    steps, lines, held = [], 0, 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count_line

    def ours_only(frame, event, argument):  # How often the event loop turns depends on timing.
        module = frame.f_globals.get("__name__", "")
        return count_line if module.startswith(("apollia_core", __name__)) else None

    def get_delivery_status(order_id: str) -> str:
        nonlocal lines, held
        now, peak = tracemalloc.get_traced_memory()
        steps.append((lines, peak - held))
        lines, held = 0, now
        tracemalloc.reset_peak()
        return "It left the depot."

    tracemalloc.start()
    sys.settrace(ours_only)
    try:
        with_react(get_delivery_status, STEPS)
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return [
        statistics.median(counts[-WINDOW:]) - statistics.median(counts[10 : 10 + WINDOW])
        for counts in zip(*steps, strict=True)
    ]


def test_step_1000_runs_no_more_code_than_step_10_and_copies_no_history():
    lines, size = growth()
    assert lines <= 0 and size < LITTLE


def test_that_fails_when_a_step_copies_the_history(monkeypatch):
    generate = ScriptedBackend.generate

    async def copying(backend, request):
        _copy = [message for message in request.messages if message]
        async for event in generate(backend, request):
            yield event

    monkeypatch.setattr(ScriptedBackend, "generate", copying)
    lines, size = growth()
    assert lines > 0 and size >= LITTLE


@contextmanager
def paused_at(step):
    """Yields a function that lets a task take one more step."""
    called, may_return, spare = Semaphore(0), Semaphore(step - 1), 250

    def get_delivery_status(order_id: str) -> str:
        called.release()
        may_return.acquire()
        return "It left the depot."

    def advance():
        may_return.release()
        assert called.acquire(timeout=60)

    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(with_react, get_delivery_status, step + spare)
        try:
            assert all(called.acquire(timeout=60) for _ in range(step))
            yield advance
        finally:
            may_return.release(step + spare)
            task.result()


def test_step_1000_takes_at_most_a_tenth_longer_than_step_10(hold):
    with paused_at(STEPS) as late, paused_at(10) as early:
        hold(late, early, at_most=1.1)
