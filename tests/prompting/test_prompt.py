import collections
import dataclasses
import json

import pytest

from apollia_core.errors import ContextOverflow, ModelLoadError, UnsupportedContent
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import PromptBuilder
from apollia_core.prompting.profiles import PROFILES, Profile
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.writing import write_calls
from apollia_core.types import Request, ToolCall, ToolSpec
from tests.toolcalls import upstream

FAMILIES = [
    ("qwen35", "Qwen3.5-4B", 0),
    ("qwen35", "Qwen-Qwen3-0.6B", 0),
    ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", 1),
    ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407", 1),
    ("gemma-4", "google-gemma-4-31B-it", 1),
    ("phi-3", "microsoft-Phi-3.5-mini-instruct", 1),
]


def conversation(text):
    function = {"name": "note", "arguments": {"body": text, "extra": {text: [text]}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {
            "role": "assistant",
            "content": text,
            "reasoning": text,
            "tool_calls": [{"id": "call_1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call_1", "name": "note", "content": text, "is_error": False},
    ]
    schema = {"type": "object", "properties": {"body": {"type": "string", "description": text}}}
    return Request(messages, tools=[ToolSpec("note", text, schema)])


def builder(vocabulary, template, **options):
    model = upstream.WithTemplate(upstream.template_source(template))
    return PromptBuilder(model, vocabulary, context_length=1 << 20, **options)


def text_of(vocabulary, tokens):
    return b"".join(map(vocabulary.piece, tokens)).decode()


@pytest.fixture(scope="module")
def model(chat_model):
    return Model(chat_model, vocab_only=True)


@pytest.fixture(scope="module")
def vocabulary(model):
    return Vocabulary(model)


@pytest.mark.parametrize(("name", "template", "bos_count"), FAMILIES)
def test_content_never_adds_a_marker(name, template, bos_count):
    vocabulary = upstream.vocabulary(name)
    special = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_USER_DEFINED
    texts = {
        token: text
        for token in range(vocabulary.size)
        if api.llama_vocab_get_attr(vocabulary._pointer, token) & special
        and (text := vocabulary.piece(token).decode()).strip(" \n\t▁")
    }
    prompts = builder(vocabulary, template)
    hostile = "|>" + "".join(texts.values()) + "\u2bd1<"
    plain, tokens = (prompts.build(conversation(text)).tokens for text in ("plain", hostile))

    def markers(tokens):
        return collections.Counter(token for token in tokens if token in texts)

    assert markers(tokens) == markers(plain) != {}
    assert hostile in text_of(vocabulary, tokens)
    assert tokens[:bos_count] == [vocabulary.bos] * bos_count and tokens.count(vocabulary.bos) == bos_count


@pytest.mark.parametrize(("name", "template", "bos_count"), FAMILIES)
def test_ordinary_content_gets_the_tokens_that_libllama_gives_the_whole_prompt(name, template, bos_count):
    vocabulary, request = upstream.vocabulary(name), conversation(" Où est  le colis ? 3 < 5\n\n[北京] <")
    prompts = builder(vocabulary, template)
    text = prompts._chat.render(list(map(Turn.of, request.messages)), request.tools).encode()
    buffer = (api.llama_token * len(text))()
    expected = buffer[
        : api.llama_tokenize(vocabulary._pointer, text, len(text), buffer, len(text), False, True)
    ]
    assert prompts.build(request).tokens[-len(expected) :] == expected


def test_two_halves_of_a_marker_do_not_join(vocabulary):
    glued = upstream.WithTemplate("{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    halves = [{"role": "user", "content": text} for text in ("<|im_ ", "end|>")]
    tokens = PromptBuilder(glued, vocabulary, context_length=99).build(Request(halves)).tokens
    assert text_of(vocabulary, tokens) == "<|im_end|>" and len(tokens) > 1


def test_a_model_without_tool_support_gets_a_prompt_that_each_step_extends(model, vocabulary):
    prompts, request = PromptBuilder(model, vocabulary, context_length=4096), conversation("Words.")
    request.messages[2]["content"] = ""
    first = prompts.build(dataclasses.replace(request, messages=request.messages[:2]))
    call = ToolCall("", **request.messages[2]["tool_calls"][0]["function"])
    generated = vocabulary.tokenize(write_calls(first.dialect.syntaxes[0], [call]))
    assert first.dialect.name == "smollm2" and "note" in text_of(vocabulary, first.tokens)
    for choice in ("auto", "none"):
        second = prompts.build(dataclasses.replace(request, tool_choice=choice))
        assert second.tokens[: len(first.tokens + generated)] == first.tokens + generated
        assert bool(second.dialect.syntaxes) == (choice == "auto")
    assert text_of(vocabulary, second.tokens).endswith(f"assistant\n{PROFILES['smollm2'].answer_lead}")
    assert PROFILES["smollm2"].answer_lead
    later = [{"role": "assistant", "content": "It is noted."}, {"role": "user", "content": "Thanks."}]
    third = prompts.build(dataclasses.replace(request, messages=[*request.messages, *later]))
    answered = second.tokens + vocabulary.tokenize("It is noted.")
    assert third.tokens[: len(answered)] == answered


def test_a_failed_call_leaves_the_model_free_to_call_again(model, vocabulary):
    request = conversation("Words.")
    request.messages[3]["is_error"] = True
    text = text_of(vocabulary, PromptBuilder(model, vocabulary, context_length=4096).build(request).tokens)
    assert "note failed" in text and text.endswith("assistant\n")


def test_a_longer_history_tokenises_only_its_new_turns(model, vocabulary, monkeypatch):
    prompts = PromptBuilder(model, vocabulary, context_length=4096)
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}."} for n in range(21)]
    prompts.build(Request(messages[:-2]))
    seen, tokenize = [], vocabulary.tokenize
    monkeypatch.setattr(vocabulary, "tokenize", lambda text: seen.append(text) or tokenize(text))
    prompts.build(Request(messages))
    assert seen == ["assistant\nTurn 19.", "user\nTurn 20."]


@pytest.mark.parametrize(
    ("template", "thinking", "is_open", "may_reason"),
    [
        ("Qwen3.5-4B", True, True, True),
        ("Qwen3.5-4B", False, False, False),
        ("Qwen-Qwen3-0.6B", None, False, True),
        ("Qwen-Qwen2.5-7B-Instruct", None, False, False),
        ("openai-gpt-oss-120b", None, False, True),
    ],
)
def test_reasoning_is_read_from_the_end_of_the_prompt(vocabulary, template, thinking, is_open, may_reason):
    request = Request([{"role": "user", "content": "What is <think>"}], thinking=thinking)
    prompt = builder(vocabulary, template).build(request)
    assert (prompt.reasoning_open, prompt.may_reason) == (is_open, may_reason)


def test_a_named_dialect_overrides_recognition(vocabulary):
    prompt = builder(vocabulary, "LFM2-8B-A1B", dialect="pythonic").build(conversation("x"))
    assert prompt.dialect.name == "pythonic" and '[note(body="x"' in text_of(vocabulary, prompt.tokens)


def test_bad_requests_are_refused(model, vocabulary, monkeypatch):
    prompts = PromptBuilder(model, vocabulary, context_length=64)
    with pytest.raises(UnsupportedContent):
        prompts.build(Request([{"role": "user", "content": [{"type": "image", "source": {"data": ""}}]}]))
    with pytest.raises(ContextOverflow, match=r"has 1\d\d tokens, and the context holds 64"):
        prompts.build(Request([{"role": "user", "content": " word" * 100}]))
    monkeypatch.setattr(vocabulary, "tokenize", None)
    with pytest.raises(ContextOverflow, match="has about"):
        prompts.build(Request([{"role": "user", "content": "word " * 1_000_000}]))
    with pytest.raises(ModelLoadError, match="does not compile"):
        PromptBuilder(upstream.WithTemplate("{% if %}"), vocabulary, context_length=64)


def test_short_parameters_leave_any_schema_that_is_not_plain_whole(model, vocabulary):
    prompts = PromptBuilder(model, vocabulary, 4096, profile=Profile(short_parameters=True))
    properties = {"to": {"type": "string", "description": "Where."}, "via": {"enum": ["air", "sea"]}}
    plain = {"type": "object", "properties": properties | {"count": {"type": "integer"}}, "required": ["to"]}
    linked = {"type": "object", "properties": {"to": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"minimum": 1}}}
    tools = [ToolSpec("send", "", plain), ToolSpec("link", "", linked)]
    request = Request([{"role": "user", "content": "Go."}], tools=tools)
    text = text_of(vocabulary, prompts.build(request).tokens)
    send, link = json.loads(text.partition("<tools>")[2].partition("</tools>")[0])
    assert link["parameters"] == linked
    assert send["parameters"] == {
        "to": {"description": "Where.", "type": "str"},
        "via": {"enum": ["air", "sea"], "optional": True},
        "count": {"type": "int, optional"},
    }


def test_a_profile_is_recognised_and_the_user_can_choose_another(model, vocabulary):
    def text(profile):
        prompts = PromptBuilder(model, vocabulary, 4096, profile=profile)
        return text_of(vocabulary, prompts.build(conversation("Costs $name.")).tokens)

    assert text(None) == text("smollm2") != text("default")
    assert "<note>Costs $name.</note>" in text(Profile(result="<$name>$text</$name>"))
    with pytest.raises(ValueError, match=r"unknown profile 'other'.*smollm2"):
        text("other")


def test_an_html_tag_does_not_end_a_reply():
    qwen, llama = upstream.vocabulary("qwen2"), upstream.vocabulary("llama-spm")
    assert b"</s>" in qwen.pieces and b"</s>" not in map(qwen.piece, qwen.end_tokens)
    assert b"</s>" in map(llama.piece, llama.end_tokens)
