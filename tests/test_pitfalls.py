"""Faults that users of similar systems have met, where the check spans several of our parts."""

import collections
import gc
import itertools
import json
import time
from pathlib import Path

import anyio
import jsonschema
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from apollia_core import Runtime, react
from apollia_core.engine import drafting
from apollia_core.errors import StepLimitReached
from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import PromptBuilder
from apollia_core.prompting.turns import Turn
from apollia_core.types import Request
from tests.engine.random_models import write_model
from tests.prompting.test_template import START, TOOLS, format_of, step

pytestmark = pytest.mark.anyio


def ask(user):
    return [{"role": "user", "content": user}]


@pytest.fixture(scope="module")
def runtime(chat_model, embedding_model):
    with Runtime(
        chat_model, embedding_model=embedding_model, context_length=1024, cache_tokens=2048
    ) as runtime:
        yield runtime


async def test_eight_requests_share_passes_and_never_hold_up_the_loop(runtime, monkeypatch):
    ticks, ticks_in_pass, decode = [], [], Context.decode

    def counted(context, *rows):
        before, seconds = len(ticks), decode(context, *rows)
        ticks_in_pass.append(len(ticks) - before)
        return seconds

    async def tick():
        while True:
            ticks.append(time.thread_time())  # The loop's own CPU time: a busy machine adds nothing to it.
            await anyio.sleep(0.001)

    await runtime.llm.complete(ask("Hi"), max_tokens=1)
    monkeypatch.setattr(Context, "decode", counted)
    gc.collect()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        asked = [ask(f"Write a long story about {n} goats.") for n in range(2, 10)]
        responses = await runtime.llm.complete_many(asked, max_tokens=12, temperature=0)
        tasks.cancel_scope.cancel()
    assert len(ticks_in_pass) < sum(response.usage.completion_tokens for response in responses) / 4
    assert max(ticks_in_pass) > 2  # The loop ran while the model did.
    assert max(np.diff(ticks)) < 0.05


async def test_drafts_cost_prose_at_most_three_percent(runtime, monkeypatch):
    row = 0.4  # of a one-row pass, as on a CPU
    monkeypatch.setattr(drafting.PassCost, "break_even", lambda *_: row)
    stream = runtime.llm.stream(ask("Write a very long story about a lighthouse."), max_tokens=100, seed=1)
    before = runtime.stats()
    async for _ in stream:
        pass
    after, tokens = runtime.stats(), stream.response.usage.completion_tokens
    drafted = after.drafted_tokens - before.drafted_tokens
    passes_saved = after.accepted_draft_tokens - before.accepted_draft_tokens
    assert tokens > 50 and drafted * row - passes_saved <= 0.03 * tokens


async def test_chat_and_embedding_take_turns_on_the_threads(runtime):
    finished = []

    async def finish(call):
        finished.append(await call)

    await runtime.llm.embed("Load the model.")
    async with anyio.create_task_group() as tasks:
        with runtime._compute_lock:
            tasks.start_soon(finish, runtime.llm.embed("Hi"))
            tasks.start_soon(finish, runtime.llm.complete(ask("Hi"), max_tokens=1))
            await anyio.sleep(0.3)
            assert not finished
    assert len(finished) == 2


# These templates take the reasoning out of a task once it is over, as their models were trained to expect.
REWRITING = {"Qwen-Qwen3-0.6B", "GLM-4.7-Flash", "MiniMax-M2", "google-gemma-4-31B-it", "openai-gpt-oss-120b"}
KEEPING = {"Qwen-Qwen2.5-7B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512", "moonshotai-Kimi-K2"}


@pytest.mark.parametrize("name", sorted({*REWRITING, *KEEPING, "Qwen3.5-4B"}))
def test_steps_and_a_new_user_turn_keep_the_prefix_with_thinking_on_and_off(name):
    chat, opening = format_of(name), 30  # The characters with which a template may open the coming reply.
    for thinking in (True, False):
        thought = "Hm." if thinking else ""
        messages, prompts = list(START), []
        for task in range(3):
            for number in range(10):
                prompts.append(chat.render(messages, TOOLS, enable_thinking=thinking, thinking=thinking))
                messages += step(f"call{task}{number}", reasoning=thought)
            messages += [Turn("assistant", "Done.", reasoning=thought), Turn("user", "More.")]
        is_rewritten = name == "Qwen3.5-4B" or (thinking and name in REWRITING)
        for number, (last, prompt) in enumerate(itertools.pairwise(prompts), 1):
            # Even then only the task that has just ended is read again, and only once.
            kept = prompts[number - 10] if is_rewritten and number % 10 == 0 else last
            assert prompt.startswith(kept[:-opening])


BOOKING = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "maxLength": 4},
        "by": {"enum": ["bus", "boat", 3]},
        "n": {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 99}, "maxItems": 2},
        "code": {"type": "string", "pattern": "^[A-C][0-9]$"},
    },
    "required": ["to", "by"],
    "additionalProperties": False,
}
SWITCH = {"type": "object", "properties": {"on": {"type": ["boolean", "null"]}}, "required": ["on"]}


async def test_120_hot_calls_of_a_random_model_all_fit_and_it_may_still_answer(tmp_path):
    schemas = {"book": BOOKING, "turn": SWITCH}
    tools = [{"name": name, "description": "", "input_schema": schema} for name, schema in schemas.items()]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    responses = []

    async def call(seed):
        responses.append(
            await runtime.llm.complete(ask("Go"), tools=tools, temperature=50, seed=seed, **forced)
        )

    async with Runtime(write_model(tmp_path / "tiny.gguf", "llama"), threads=1) as runtime:
        async with anyio.create_task_group() as tasks:
            for seed in range(120):
                tasks.start_soon(call, seed)
        plain = await runtime.llm.complete(ask("Go"), tools=tools, temperature=0, max_tokens=9)
    calls = [call for response in responses for call in response.tool_calls]
    assert len(calls) == 120 and not any(response.malformed_calls for response in responses)
    assert all(jsonschema.Draft202012Validator(schemas[c.name]).is_valid(c.arguments) for c in calls)
    assert min(collections.Counter(call.name for call in calls)[name] for name in schemas) > 24
    assert len({json.dumps(call.arguments) for call in calls}) > 36
    assert plain.content.isalpha() and not plain.tool_calls


async def test_a_call_cut_by_max_tokens_never_runs(tmp_path):
    ran = []

    def turn(on: bool):
        ran.append(on)

    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_steps": 1}
    async with Runtime(write_model(tmp_path / "tiny.gguf", "llama"), threads=1) as runtime:
        ctx = runtime.context(tools=[turn])
        for max_tokens in itertools.count(20, 23):
            with pytest.raises(StepLimitReached) as ended:
                await react(ctx, "", "Go", max_tokens=max_tokens, **options)
            if ran:
                break
            assert "not run" in ended.value.transcript[-1]["content"]
    (value,) = ran
    assert max_tokens >= len(f'<tool_call>[{{"name": "turn", "arguments": {{"on": {json.dumps(value)}}}}}')


def test_prompt_tokens_are_the_reference_tokenizers(chat_model):
    reference = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    model, text = Model(chat_model, vocab_only=True), " Où est  le colis n°1234 ?\n\n北京 🌱"
    messages = [{"role": "system", "content": "Be brief."}, *ask(text)]
    turns = "".join(
        f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages
    )
    prompt = PromptBuilder(model, Vocabulary(model), context_length=99).build(Request(messages))
    assert prompt.tokens == reference.compile().encode(f"{turns}<|im_start|>assistant\n").ids


def bert(weights, tokens):
    """all-MiniLM-L6-v2's unit vector, computed from its checkpoint."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    word, position, kind = (
        weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm(word[tokens] + position[: len(tokens)] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(6)):
        query, key, value = (
            dense(x, f"{layer}.attention.self.{n}").reshape(-1, 12, 32).swapaxes(0, 1)
            for n in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / 32**0.5
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (odds / odds.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        wide = dense(x, f"{layer}.intermediate.dense")
        wide *= (1 + np.tanh(0.7978846 * (wide + 0.044715 * wide * wide * wide))) / 2
        x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0) / np.linalg.norm(x.mean(0))


async def test_embeddings_match_the_checkpoint_when_short_at_the_window_and_past_it(runtime):
    repository, room = "sentence-transformers/all-MiniLM-L6-v2", 254
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    ids = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = ["the", "cat", "sleeps"] * 85 + ["a", "bank", "lends", "money"] * 65
    words = [word if word in ids else "now" for word in words]
    for length in (3, room, 513):
        text = words[:length]
        windows = [["[CLS]", *text[at : at + room], "[SEP]"] for at in range(0, length, room)]
        expected = sum(
            bert(weights, [ids[word] for word in window]) * (len(window) - 2) for window in windows
        )
        assert await runtime.llm.embed(" ".join(text)) @ expected / np.linalg.norm(expected) > 0.999
