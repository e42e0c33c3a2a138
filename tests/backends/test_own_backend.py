"""A backend that the user wrote, with only the members that the docs ask for."""

import logging

import numpy as np
import pytest

from apollia_core import Budget, Runtime
from apollia_core.backends import Price, caller
from apollia_core.errors import BackendError, BackendNotConfigured, BudgetExceeded
from apollia_core.types import Finished, TextDelta, Usage

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi there, how are you?"}]


class Own:
    context_length = None

    def __init__(self, usage=None, failures=0, **members):
        self.usage, self.failures, self.keys = usage or Usage(), failures, []
        vars(self).update(members)

    def _attempt(self):
        self.keys.append(caller().secret("own_key"))
        if len(self.keys) <= self.failures:
            raise BackendError(f"busy, key {self.keys[-1]}", retryable=True)

    async def generate(self, request):
        self._attempt()
        yield TextDelta("one")
        yield TextDelta(" two" if caller().secret("own_key") == self.keys[-1] else " lost")
        yield Finished("end_turn", self.usage)

    async def embed(self, texts):
        self._attempt()
        return np.ones((len(texts), 2), np.float32)

    async def aclose(self):
        pass


def context(backend, **options):
    return Runtime(backends={"own": backend}).context(**options)


async def test_it_is_retried_and_reads_secrets_that_reach_no_log(caplog):
    caplog.set_level(logging.INFO)
    backend = Own(failures=5)
    ctx = context(backend, secrets={"own_key": "sk-own-123"})
    with pytest.raises(BackendError, match=r"key \[secret\]"):
        await ctx.llm.complete(HI)
    assert await ctx.llm.embed("Hi", backend="own") == [1, 1]
    assert (await ctx.llm.complete(HI)).content == "one two"
    assert backend.keys == ["sk-own-123"] * 7 and caller().secret("own_key") is None
    assert "retrying" in caplog.text and "sk-own" not in caplog.text
    with pytest.raises(BackendError):
        await context(Own(failures=1, max_retries=0)).llm.complete(HI)


@pytest.mark.parametrize(
    ("backend", "cost"),
    [
        (Own(), None),
        (Own(Usage(3, 2)), None),
        (Own(price=Price(1e6, 2e6)), None),
        (Own(Usage(3, 2), price=0.5), None),
        (Own(price=Price(0, 0)), 0),
        (Own(Usage(3, 2), price=Price(1e6, 2e6)), 7),
        (Own(Usage(cost_usd=0.25)), 0.25),
    ],
)
async def test_a_cost_is_given_priced_or_unknown(backend, cost):
    ctx = context(backend, budget=Budget(max_total_tokens=100, max_cost_usd=100))
    assert (await ctx.llm.complete(HI)).usage.cost_usd == ctx.budget.usage.cost_usd == cost


@pytest.mark.parametrize("use", ["whole", "abandoned", "embed"])
async def test_an_unknown_cost_stops_a_context_with_a_cost_limit(use):
    ctx = context(Own(), budget=Budget(max_cost_usd=1))
    if use == "abandoned":
        async with ctx.llm.stream(HI) as stream:
            await anext(stream)
    else:
        await (ctx.llm.complete(HI) if use == "whole" else ctx.llm.embed("Hi", backend="own"))
    with pytest.raises(BudgetExceeded, match="no known price"):
        await ctx.llm.complete(HI)
    with pytest.raises(BackendNotConfigured, match="no known price"):
        await context(Own(price=None), budget=Budget(max_cost_usd=1)).llm.complete(HI)
