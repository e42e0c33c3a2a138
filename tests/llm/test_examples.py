"""The four calls of `ctx.llm`, as an agent writes them, on real models."""

import numpy as np
import pytest

from apollia_core import Runtime, image_from_url, text
from apollia_core.errors import ContextOverflow, UnsupportedContent

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def runtime(chat_model, embedding_model):
    with Runtime(chat_model, embedding_model=embedding_model, context_length=1024) as runtime:
        yield runtime


@pytest.fixture
async def ctx(runtime):
    async with runtime.context() as ctx:
        yield ctx


async def test_complete(ctx):
    response = await ctx.llm.complete(
        messages=[
            {"role": "system", "content": "You are a careful assistant."},
            {"role": "user", "content": "Summarize this transcript in 3 bullets."},
        ],
        temperature=0.3,
        max_tokens=500,
        seed=1,
    )
    assert response.content.strip()
    assert isinstance(response.latency_ms, int) and response.latency_ms > 0
    assert response.usage.prompt_tokens > 20 and 0 < response.usage.completion_tokens <= 500
    assert response.usage.cost_usd == 0.0


async def test_chat(ctx):
    system, user = "You are a French-to-English translator.", "Le chat dort sur le tapis."
    response = await ctx.llm.chat(system=system, user=user, temperature=0.0, max_tokens=24)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    same = await ctx.llm.complete(messages, temperature=0.0, max_tokens=24)
    assert response.content.strip()
    assert response.usage.prompt_tokens == same.usage.prompt_tokens
    assert response.content.split()[0] == same.content.split()[0]


async def test_stream(runtime):
    events = []
    async with runtime.context(on_event=events.append) as ctx:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = ctx.llm.stream(messages=question, temperature=0, max_tokens=24)
        tokens = []
        async for token in stream:
            ctx.events.emit_token(token)
            tokens.append(token)
    assert len(events) == len(tokens) > 1
    assert "".join(tokens) == stream.response.content and "Paris" in stream.response.content


async def test_embed(ctx):
    vector = await ctx.llm.embed(text="Le runtime Apollia est local-first.")
    assert len(vector) == 384 and all(type(value) is float for value in vector)
    near, far = await ctx.llm.embed_many(["The Apollia runtime is local-first.", "Soup of the day"])
    assert np.dot(vector, near) > 0.5 > np.dot(vector, far)


async def test_what_the_local_model_cannot_take_is_a_clear_error(ctx):
    content = [text("Voici le diagramme du système."), image_from_url("https://example.com/diagram.png")]
    with pytest.raises(UnsupportedContent, match="image"):
        await ctx.llm.complete([{"role": "user", "content": content}], backend="local")
    with pytest.raises(ContextOverflow, match=r"2,?0\d\d.*1,?024"):
        await ctx.llm.chat("Be brief.", "word " * 2000)
