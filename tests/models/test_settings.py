"""What a checkpoint says about sampling, tokenising and chat reaches llama.cpp."""

import codecs
import ctypes
import json

import pytest

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.models import resolve

END = 257
# As the tokenizer.json files of these families have them.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@pytest.fixture
def converted(checkpoint, cache):
    """Loads the checkpoint, after merging each keyword's value into the JSON file of that name."""
    models = []

    def load(**files):
        for name, changes in files.items():
            path = checkpoint / f"{name}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        models.append(Model(resolve(checkpoint), vocab_only=True))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        (
            {"do_sample": True, "temperature": 1, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
            {"temp": 1, "top_k": 20, "top_p": 0.8, "penalty_repeat": 1.05},
        ),
        ({"temperature": 0.6, "top_k": 0, "min_p": 0, "top_p": None}, {"temp": 0.6, "top_k": 0, "min_p": 0}),
        ({"do_sample": False}, {"temp": 0}),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.9}, {"temp": 0, "top_p": 0.9}),
        ({"do_sample": None, "temperature": 0.7}, {"temp": 0.7}),
    ],
)
def test_sampling_settings(converted, settings, expected):
    model = converted(generation_config=settings)
    keys = ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    found = {key: float(text) for key in keys if (text := model.metadata(f"general.sampling.{key}"))}
    assert found == pytest.approx(expected)


def test_suppressed_tokens(converted):
    model = converted(generation_config={"suppress_tokens": [7, 0, 100_000]})
    count = ctypes.c_int32()
    tokens = api.llama_vocab_get_suppress_tokens(model.vocab_pointer, ctypes.byref(count))
    assert tokens[: count.value] == [7, 0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {END}),
        ({"generation_config": {"eos_token_id": 0}}, {END, 0}),
        ({"generation_config": {"eos_token_id": [1, END, 2, 3, 4, 5, 5]}}, {END, 1, 2, 3, 4, 5}),
        ({"config": {"eos_token_id": [1, 2]}}, {END, 1, 2}),
        ({"config": {"eos_token_id": [1, 2]}, "generation_config": {"eos_token_id": [3]}}, {END, 3}),
    ],
)
def test_every_end_token_ends_a_reply(converted, files, expected):
    vocabulary = Vocabulary(converted(**files))
    assert vocabulary.end_tokens == expected
    assert vocabulary.eos == END  # Templates write this one.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": "warm"}, "temperature in generation_config.json must be a number"),
        ({"top_k": 2**40}, "top_k in generation_config.json"),
        ({"suppress_tokens": ["<end>"]}, "suppress_tokens must hold token ids"),
        ({"eos_token_id": list(range(6))}, "7 end tokens"),
    ],
)
def test_unusable_settings_are_named(converted, settings, message):
    with pytest.raises(ModelLoadError, match=message):
        converted(generation_config=settings)


@pytest.mark.parametrize("older", [{}, {"chat_template": None}, {"chat_template": "older"}])
def test_template_files_come_first(converted, checkpoint, older):
    (checkpoint / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + "é\r\nchat".encode())
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    model = converted(tokenizer_config=older)
    assert model.metadata("tokenizer.chat_template") == "é\nchat"
    assert model.metadata("tokenizer.chat_template.tool_use") == "tools"


def test_the_template_in_the_tokenizer_config_is_kept(converted):
    assert converted(tokenizer_config={"chat_template": "chat"}).metadata("tokenizer.chat_template") == "chat"


def splitting(checkpoint, pattern, **model):
    """A tokenizer in which "12" is a merge, and "xy" a token that no merge makes."""
    old = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    steps = [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel", "use_regex": False}]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": old | model | {"vocab": old["vocab"] | {"12": 258, "xy": 259}, "merges": ["1 2"]},
    }


@pytest.mark.parametrize(
    ("pattern", "ignore_merges", "expected"),
    [(QWEN_SPLIT, False, b"x y 1 2"), (LLAMA_SPLIT, False, b"x y 12"), (LLAMA_SPLIT, True, b"xy 12")],
    ids=["qwen", "granite", "smollm3"],
)
def test_text_is_split_as_the_tokenizer_says(converted, checkpoint, pattern, ignore_merges, expected):
    vocabulary = Vocabulary(converted(tokenizer=splitting(checkpoint, pattern, ignore_merges=ignore_merges)))
    assert [vocabulary.piece(token) for token in vocabulary.tokenize("xy12")] == expected.split()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_prompt_starts_with_bos_only_if_the_tokenizer_puts_it_there(converted, checkpoint, adds_bos):
    frame = [{"SpecialToken": {"id": "<end>"}}] * adds_bos + [{"Sequence": {"id": "A"}}]
    tokenizer = splitting(checkpoint, LLAMA_SPLIT, ignore_merges=True)
    tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": frame}
    model = converted(tokenizer=tokenizer, tokenizer_config={"bos_token": "<end>"})
    assert Vocabulary(model).adds_bos == adds_bos
