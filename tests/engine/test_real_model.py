import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

from apollia_core import Optimisations, Runtime, image_from_bytes
from apollia_core.errors import ContextOverflow, IncompleteOutput, UnsupportedContent

pytestmark = pytest.mark.anyio
PERSON = {
    "type": "object",
    "properties": {"full_name": {"type": "string", "maxLength": 20}, "age_in_years": {"type": "integer"}},
    "required": ["full_name", "age_in_years"],
}


@pytest.fixture(scope="module")
def runtime(chat_model):
    with Runtime(chat_model, context_length=2048) as runtime:
        yield runtime


def ask(user, system="You are concise."):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


async def test_eight_cold_requests_evaluate_their_shared_prefix_once(runtime):
    system = " ".join(f"Rule {n}: shelf {n * 7} holds parcels." for n in range(40))
    before = runtime.stats().prefilled_tokens
    responses = await runtime.llm.complete_many([ask(f"{n}: hello", system) for n in range(8)], max_tokens=2)
    length = responses[0].usage.prompt_tokens
    assert length > 400
    assert runtime.stats().prefilled_tokens - before < length + 7 * 12
    assert sum(response.usage.cached_tokens > length - 12 for response in responses) == 7


def test_64_requests_from_four_loops_each_get_their_own_text(runtime):
    examples = [
        {"role": role, "content": text.format(code)}
        for code in (1234, 9051, 2768)
        for role, text in (("user", "Repeat the code {}."), ("assistant", "Code: {}"))
    ]
    codes = [str(3000 + 89 * n) for n in range(64)]

    async def repeat(share):
        asked = [[*examples, {"role": "user", "content": f"Repeat the code {code}."}] for code in share]
        return await runtime.llm.complete_many(asked, temperature=0, max_tokens=10)

    with ThreadPoolExecutor(4) as pool:
        loops = [
            pool.submit(anyio.run, repeat, codes[n * 16 : n * 16 + 16], backend=["asyncio", "trio"][n % 2])
            for n in range(4)
        ]
    replies = [response.content for loop in loops for response in loop.result()]
    assert [[code for code in codes if code in reply] for reply in replies] == [[code] for code in codes]


async def test_optimisations_save_passes_and_change_no_answer(chat_model):
    asked = [ask(f"{name} is {age} years old.") for name, age in [("Ada King", 36), ("Tom Lee", 71)]]
    answers, passes = [], []
    for is_on in (True, False):
        async with Runtime(chat_model, optimisations=Optimisations(*[is_on] * 4)) as runtime:
            responses = await runtime.llm.complete_many(asked, schema=PERSON, temperature=0)
            answers.append([response.parsed for response in responses])
            passes.append(runtime.stats().forward_passes)
    assert answers[0] == answers[1]
    assert answers[0][0] == {"full_name": "Ada King", "age_in_years": 36}
    assert passes[0] < 0.7 * passes[1]


async def test_limits_and_stops_apply_inside_a_forced_run(runtime):
    complete = functools.partial(runtime.llm.complete, ask("Ada is 36."), schema=PERSON)
    with pytest.raises(IncompleteOutput) as cut:
        await complete(max_tokens=2)
    assert cut.value.response.usage.completion_tokens == 2
    with pytest.raises(IncompleteOutput) as stopped:
        await complete(stop=["l_n"])
    response = stopped.value.response
    assert ("".join(response.content.split()), response.stop_reason) == ('{"ful', "stop_sequence")


async def test_characters_that_span_tokens_stream_whole(runtime):
    schema = {"enum": ["🌱 種をまく é"]}
    chunks = [chunk async for chunk in runtime.llm.stream(ask("Say it."), schema=schema)]
    assert "".join(chunks) == '"🌱 種をまく é"'


async def test_what_the_model_cannot_take_is_a_clear_error(runtime):
    with pytest.raises(ContextOverflow, match=r"has 3\d\d\d tokens.*2048"):
        await runtime.llm.complete(ask("word " * 3000))
    with pytest.raises(UnsupportedContent, match="text only"):
        await runtime.llm.complete(ask([image_from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30), "image/png")]))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to take pages back")
def test_an_empty_cache_holds_no_memory(chat_model):
    before = psutil.Process().memory_info().rss
    with Runtime(chat_model, cache_tokens=32_768, gpu_layers=0):  # 720 MiB when full
        assert psutil.Process().memory_info().rss - before < 400 << 20
