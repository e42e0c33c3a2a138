"""Every message reaches the model, whatever its template."""

import datetime
import enum
import itertools
import re

import pydantic
import pytest
from huggingface_hub import hf_hub_download

from apollia_core.llm.messages import normalise
from apollia_core.llm.tools import tool_spec
from apollia_core.prompting import template
from apollia_core.prompting.builder import PromptBuilder
from apollia_core.prompting.profiles import PROFILES, find_profile
from apollia_core.types import Request, ToolSpec
from tests.toolcalls import upstream

# A letter a message: system, developer, user, assistant, a call, text and a call, a pair of calls, a result.
CHATS = "u su sdu ssu uu suu suau suaau sau au s sus suasu suadu sua"
LOOPS = "sucr sutr suprr sucrcr sutrtr sucru sucrau sucraucr sucrsu suucr sucrtr sutrautr sucra sdutrau"
UNANSWERED = "sucur suc sucu supru"
HISTORIES = f"{CHATS} {LOOPS} {UNANSWERED}".split()


class Unit(enum.Enum):
    KILOGRAM = "kilogram"


class Address(pydantic.BaseModel):
    postcode: str


def weigh(unit: Unit, to: Address, fragile: bool | None = None):
    """Purpose of the tool."""


NULLABLE = {"type": "object", "properties": {"note": {"type": ["string", "null"], "description": "Any."}}}
TOOLS = [tool_spec(weigh), tool_spec(ToolSpec("note", "Purpose of the other.", NULLABLE))]


def history(shape):
    messages, unanswered, labels = [], [], (f"Text{n}x" for n in itertools.count())
    for letter in shape:
        if letter == "r":
            messages.append({"role": "tool", "tool_call_id": unanswered.pop(0), "content": next(labels)})
        elif letter in "ctp":
            ids = [f"call{len(messages)}_{n}" for n in range(1 + (letter == "p"))]
            calls = [
                {"id": id_, "function": {"name": "note", "arguments": {"note": next(labels)}}} for id_ in ids
            ]
            messages.append(
                {"role": "assistant", "content": next(labels) * (letter == "t"), "tool_calls": calls}
            )
            unanswered += ids
        else:
            role = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}[letter]
            messages.append({"role": role, "content": next(labels)})
    return normalise(messages)


@pytest.fixture(scope="module")
def sources(tool_model):
    found = {
        path.stem: path.read_text(encoding="utf-8") for path in sorted(upstream.folder().glob("*.jinja"))
    }
    for repository in ("HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"):
        with open(hf_hub_download(repository, "chat_template.jinja"), encoding="utf-8") as file:
            found[repository] = file.read()
    return {name: source for name, source in found.items() if not name.endswith(("-tts", "-ASR"))}


@pytest.fixture(scope="module")
def prompt(sources, small_vocabulary):
    builders = {
        name: PromptBuilder(upstream.WithTemplate(s), small_vocabulary, 1 << 20)
        for name, s in sources.items()
    }

    def text(name, messages, tools=(), **options):
        tokens = builders[name].build(Request(messages, tools, **options)).tokens
        return b"".join(small_vocabulary.pieces[token] for token in tokens).decode()

    return text


def test_every_template_shows_every_message_of_every_history(sources, prompt):
    lost = {}
    for name, shape, tools in itertools.product(sources, HISTORIES, ((), TOOLS)):
        messages = history(shape)
        expected = [*re.findall(r"Text\d+x", str(messages)), *(tool.description for tool in tools)]
        try:
            text = prompt(name, messages, tools)
        except ValueError as error:
            text = str(error)
        if any(label not in text for label in expected):
            lost.setdefault(name, []).append(shape)
    # A translation template, which takes no chat at all.
    assert {name: len(shapes) for name, shapes in lost.items()} == {
        "google-translategemma-4b-it": 2 * len(HISTORIES)
    }


def test_every_template_shows_the_types_of_parameters(sources, prompt):
    texts = {name: prompt(name, history("su"), TOOLS).lower() for name in sources if "translate" not in name}
    words = ("kilogram", "postcode", "bool")
    assert {name for name, text in texts.items() if not all(word in text for word in words)} == set()


@pytest.mark.parametrize(
    "name", ["mistralai-Mistral-Nemo-Instruct-2407", "unsloth-mistral-Devstral-Small-2507"]
)
@pytest.mark.parametrize("shape", ["suucr", "sucru", "sutrtr"])
def test_a_repair_keeps_the_familys_own_markup(prompt, name, shape):
    text = prompt(name, history(shape), TOOLS)
    assert all(marker in text for marker in ("[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]"))


def test_a_template_that_would_drop_a_message_is_an_error(small_vocabulary):
    prompts = PromptBuilder(upstream.WithTemplate("{{ messages[-1].content }}"), small_vocabulary, 99)
    with pytest.raises(ValueError, match="leaves out a message"):
        prompts.build(Request(history("uau")))


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("ibm-granite/granite-4.0-350m", "assistant<|end_of_role|>"),
        ("Qwen3.5-4B", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "</think>"),
        ("openai-gpt-oss-120b", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_last_message_of_the_assistant_is_continued(prompt, name, ending):
    text = prompt(name, [*history("su"), {"role": "assistant", "content": '{"capital": "'}])
    assert text.endswith('{"capital": "') and text.removesuffix('{"capital": "').rstrip().endswith(
        ending.rstrip()
    )


def test_the_schema_is_described_where_it_stays_cached(prompt):
    due = {"type": "string", "format": "date", "description": "When it must be paid."}
    schema, name = {"type": "object", "properties": {"due": due}}, "ibm-granite/granite-4.0-350m"
    shared = prompt(name, history("su"), schema=schema).partition("Text1x")[0]
    assert all(part in shared for part in ("Text0x", "due", "When it must be paid.", "YYYY-MM-DD"))
    assert prompt(name, history("su"), schema=schema, describe_schema=False) == prompt(name, history("su"))


def test_an_effort_reaches_a_template_that_knows_levels(prompt):
    assert "Reasoning: low" in prompt("openai-gpt-oss-120b", history("su"), reasoning_effort="low")


def test_an_unknown_family_may_chain_calls_and_make_small_talk(prompt):
    text = prompt("google-gemma-2-2b-it", history("sucr"), TOOLS)
    assert "can then call more" in text and "refuse" not in text
    assert text.endswith("note returned:\nText4x<end_of_turn>\n<start_of_turn>model\n")


def test_smollm3_sees_tagged_results_and_its_tools_outlast_midnight(sources, prompt, monkeypatch):
    name = "HuggingFaceTB/SmolLM3-3B"
    today = prompt(name, history("sucr"), TOOLS)
    assert "user\n<tool_response>\nText4x\n</tool_response>\n\nMy request was: Text1x\nIf it needs" in today
    thought = [
        {"role": "assistant", "content": "Yes.", "reasoning": "Hm."},
        {"role": "user", "content": "Go."},
    ]
    assert "<think>Hm.</think>\nYes." in prompt(name, history("u") + thought, TOOLS)

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(1)

    monkeypatch.setattr(template, "datetime", Tomorrow)
    tomorrow = prompt(name, history("sucr"), TOOLS)
    assert today != tomorrow and today.partition("</tools>")[0] == tomorrow.partition("</tools>")[0]
    # Some copies of the template have no word of tools.
    without_tools = {"tokenizer.chat_template": sources[name].replace("tools", "others")}
    assert find_profile(without_tools.get) is PROFILES["smollm3"]
