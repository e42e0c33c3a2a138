"""A long prompt is read in slices while another request streams. Time is counted in rows, at 5 ms each."""

import time

import pytest

from apollia_core import Optimisations, Runtime
from apollia_core.engine import scheduler
from apollia_core.libllama.context import Context
from tests.engine.random_models import ask, letters

pytestmark = pytest.mark.anyio
ROW_SECONDS = 0.005  # A full batch then takes 0.8 s.
MOST_ROWS = 60 + 1  # 0.3 s of the prompt, and the stream's own row


async def largest_pass_beside_a_stream(model, monkeypatch):
    passes, decode = [], Context.decode

    def counted(context, *rows):
        passes.append(len(context.batch))
        decode(context, *rows)
        time.sleep(0.005)  # So that the stream outlasts the prompt.
        return passes[-1] * ROW_SECONDS

    monkeypatch.setattr(Context, "decode", counted)
    async with Runtime(model, threads=1, optimisations=Optimisations(drafting=False)) as runtime:
        stream = runtime.llm.stream(ask("s", letters(0, 20)), temperature=0)
        await anext(stream)
        await runtime.llm.complete(ask("t", letters(1, 1000)), max_tokens=1)
        await stream.aclose()
    stats = runtime.stats()
    assert stats.generated_tokens == stats.forward_passes + 1, "the stream sat out a pass"
    return max(passes)


async def test_a_long_prompt_does_not_stall_a_stream(models, monkeypatch):
    assert 0.9 * MOST_ROWS < await largest_pass_beside_a_stream(models["llama"], monkeypatch) <= MOST_ROWS


@pytest.mark.parametrize("seconds", [0.31, 1e9], ids=["a longer cap", "no cap"])
async def test_that_fails_with(models, monkeypatch, seconds):
    monkeypatch.setattr(scheduler, "STALL_SECONDS", seconds)
    assert await largest_pass_beside_a_stream(models["llama"], monkeypatch) > MOST_ROWS
