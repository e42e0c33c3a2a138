import re
from pathlib import Path

import pytest

from apollia_core.prompting.recognition import recognise
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError
from apollia_core.prompting.turns import Turn
from apollia_core.types import ToolCall, ToolSpec
from tests.toolcalls import upstream
from tests.toolcalls.replies import parse

DOCS = Path(__file__).parents[2] / "docs" / "tool-calls.md"
ARGUMENTS = {"at": {"wait": [5, 10]}, "body": 'Il dit "oui"\n<b> & 007', "litres": 2.5, "soak": True}
TYPES = {"at": "object", "body": "string", "litres": "number", "soak": "boolean"}
PROPERTIES = {key: {"type": kind, "description": "Some value."} for key, kind in TYPES.items()}
TOOLS = [
    ToolSpec("water_bed", "Water a bed.", {"type": "object", "properties": PROPERTIES, "required": ["at"]})
]
START = [Turn("system", "You garden."), Turn("user", "Go on.")]


def step(*ids, reasoning=""):
    calls = tuple(ToolCall(id_, "water_bed", ARGUMENTS) for id_ in ids)
    results = [Turn("tool", f"Result {id_}.", call_id=id_, name="water_bed") for id_ in ids]
    return [Turn("assistant", calls=calls, reasoning=reasoning), *results]


def format_of(name):
    return recognise(ChatTemplate(upstream.template_source(name), bos_token="<s>", eos_token="</s>"))


@pytest.fixture(scope="module")
def formats():
    names = sorted(path.stem for path in upstream.folder().glob("*.jinja"))
    return {name: format_of(name) for name in names if not name.endswith(("-tts", "-ASR"))}  # speech models


def test_the_documented_families_are_the_recognised_ones(formats):
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", DOCS.read_text(encoding="utf-8"), re.MULTILINE)
    documented = {name: dialect for dialect, names in rows for name in names.split(", ") if name in formats}
    assert documented == {name: chat.dialect.name for name, chat in formats.items() if chat.is_recognised}


def test_a_call_rendered_by_each_recognised_template_parses_back(formats):
    misread = {}
    for name, chat in formats.items():
        if chat.is_recognised:
            text = chat.render([*START, *step("one")], TOOLS)
            turn = text[text.index("Go on.") + 6 : text.rindex("Result one.")]
            opener = chat.dialect.syntaxes[0].opener
            # The model's own output starts at the call: what precedes it is the template's.
            start = turn.rindex("<|start|>", 0, turn.index(opener)) if chat.dialect.answer_header else None
            reply = parse(chat.dialect.name, turn[turn.index(opener) if start is None else start :], TOOLS)
            if reply.calls != [("water_bed", ARGUMENTS)]:
                misread[name] = reply.calls
    # That template does not escape quotes, so what it writes here is malformed.
    assert misread == {"LFM2.5-VL": []}


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", None),
        ("Qwen-Qwen3-0.6B", True),
        ("Qwen3.5-4B", True),
        ("Qwen3.5-4B", False),
        ("Qwen3-Coder", None),
        ("GLM-4.7-Flash", True),
        ("MiniMax-M2", True),
        ("deepseek-ai-DeepSeek-V3.2", True),
        ("google-gemma-4-31B-it", True),
        ("google-gemma-2-2b-it", None),
        ("meta-llama-Llama-3.1-8B-Instruct", None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", None),
        ("moonshotai-Kimi-K2", None),
        ("openai-gpt-oss-120b", True),
    ],
)
def test_each_prompt_of_a_loop_extends_the_last(formats, name, thinking):
    messages, last = list(START), ""
    switch = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    for number in range(10):
        prompt = formats[name].render(messages, TOOLS, **switch)
        assert prompt.startswith(last)
        assert not (thinking and number) or f"Thought {number - 1}." in prompt
        last = prompt
        messages += step(f"call{number}", reasoning=f"Thought {number}." if thinking else "")


DOUBLING = "{% set n = namespace(v=START) %}{% for _ in range(60) %}{% set n.v = STEP %}{% endfor %}{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{{ 'x' * 10**9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10**9) }}",
        "{{ 'x'.ljust(10**9) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ ('x' * 30000).replace('x', 'y' * 30000) }}",
        "{{ range(30000) | join('y' * 30000) }}",
        "{{ [1] | batch(10**9, 0) | list }}",
        DOUBLING.replace("START", "'x'").replace("STEP", "n.v ~ n.v"),
        DOUBLING.replace("START", "'x'").replace("STEP", "n.v + n.v"),
        DOUBLING.replace("START", "[]").replace("STEP", "[n.v, n.v]"),
        DOUBLING.replace("START", "'\"'").replace("STEP", "n.v | tojson"),
    ],
)
def test_a_template_cannot_escape_or_run_away(source):
    with pytest.raises(ChatTemplateError, match=r"unsafe|no loader|too long|too large|more than"):
        ChatTemplate(source).render([])
