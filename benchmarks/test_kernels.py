from contextlib import contextmanager
from functools import partial

import anyio
import pytest

from apollia_core import Optimisations, Runtime
from apollia_core.bench.workloads.prose import logbook
from benchmarks.timing import TooSlow, hold

LIMIT = 0.8


@contextmanager
def eight_streams(model, *, kernels):
    """Yields a function that decodes them after a long prefix, which is in the cache already."""
    system = {"role": "system", "content": logbook(model, 1024)}
    prompts = [[system, {"role": "user", "content": f"Describe day {day}."}] for day in range(1, 9)]
    with Runtime(model, threads=1, optimisations=Optimisations(kernels=kernels, drafting=False)) as runtime:
        decode = partial(anyio.run, partial(runtime.llm.complete_many, prompts, temperature=0, max_tokens=6))
        decode()
        yield decode


@pytest.fixture(scope="module")
def reference(chat_model):
    with eight_streams(chat_model, kernels=False) as decode:
        yield decode


def test_decoding_takes_at_most_four_fifths_of_the_time_of_llama_cpps_kernels(chat_model, reference):
    with eight_streams(chat_model, kernels=True) as decode:
        hold(decode, reference, at_most=LIMIT, lead=4)


def test_that_fails_without_our_kernels(chat_model, reference):
    with eight_streams(chat_model, kernels=False) as decode, pytest.raises(TooSlow):
        hold(decode, reference, at_most=LIMIT, lead=4)
