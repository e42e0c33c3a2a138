"""Images on the local engine, with SmolVLM.

Its own projector cuts any image into 5 to 17 tiles, each of which takes a second. The tests that do not judge
its sight use a copy that makes two tiles.
"""

import io
import shutil
from typing import Literal

import anyio
import gguf
import pytest
from PIL import Image

from apollia_core import Runtime, ToolCall, image_from_bytes, image_from_url, react, text
from apollia_core.bench.workloads.pictures import VISION_MODEL, circles, colour, printed
from apollia_core.errors import ContextOverflow, ModelLoadError, UnsupportedContent
from apollia_core.libllama import projector
from apollia_core.models.reference import projector_of, resolve
from apollia_core.prompting.pictures import Pictures
from apollia_core.testing import ScriptedBackend
from tests.serve.servers import serving

GREEDY = {"temperature": 0, "max_tokens": 10}
RED, BLUE = colour("red"), colour("blue")


@pytest.fixture(scope="module")
def model():
    return resolve(VISION_MODEL)


def edited(source, target, key, value):
    field = gguf.GGUFReader(shutil.copy(source, target), "r+").fields[key]
    field.parts[field.data[0]][0] = value
    return target


@pytest.fixture(scope="module")
def coarse(model, tmp_path_factory):
    target = tmp_path_factory.mktemp("vision") / "mmproj.gguf"
    return edited(projector_of(model), target, "clip.vision.preproc_image_size", 512)


@pytest.fixture(scope="module")
def runtime(model, coarse):
    with Runtime(model, projector=coarse, context_length=1024) as runtime:
        yield runtime


def test_it_sees_a_colour_a_word_and_a_count(model):
    with Runtime(model, context_length=1024) as runtime:
        for picture in (colour("green"), printed("PARCEL"), circles(2)):
            assert picture.is_answered_by(
                reply := runtime.blocking.complete(picture.messages(), **GREEDY).content
            ), reply


def test_an_image_is_encoded_and_evaluated_once_and_shared_with_no_other(runtime):
    llm, before = runtime.blocking, runtime.stats()
    questions = [RED.messages(f"{number}. What colour is this image?") for number in range(8)]
    replies = llm.complete_many(questions, **GREEDY)
    image_tokens = sum(token < 0 for token in llm.preview(questions[0]).tokens)
    assert all(
        RED.is_answered_by(reply.content) and reply.usage.prompt_tokens > image_tokens >= 64
        for reply in replies
    )
    assert runtime.stats().encoded_images == before.encoded_images + 1
    assert runtime.stats().prefilled_tokens - before.prefilled_tokens < image_tokens + 8 * 20

    later = llm.complete(
        [*questions[0], replies[0].message, {"role": "user", "content": "Are you sure?"}], **GREEDY
    )
    assert later.usage.cached_tokens > image_tokens
    other = llm.complete(BLUE.messages(), **GREEDY)
    assert BLUE.is_answered_by(other.content) and other.usage.cached_tokens < 10


def test_the_disk_cache_knows_an_image_by_its_content(model, coarse, tmp_path):
    def ask(picture):
        system = {"role": "system", "content": "Look closely. " * 80}
        with Runtime(model, projector=coarse, context_length=1024, prefix_cache_dir=tmp_path) as runtime:
            reply = runtime.blocking.complete([system, *picture.messages()], **GREEDY)
            return picture.is_answered_by(reply.content), runtime.stats().encoded_images

    assert [ask(RED), ask(RED), ask(BLUE)] == [(True, 1), (True, 0), (True, 1)]


def test_two_images_never_begin_with_the_same_id(runtime, monkeypatch):
    ids = Pictures._ids
    monkeypatch.setattr(Pictures, "_ids", staticmethod(lambda digest, count: ids(b"the same", count)))
    firsts = {
        next(t for t in runtime.blocking.preview(colour(name).messages()).tokens if t < 0)
        for name in ("teal", "navy")
    }
    assert len(firsts) == 2


def test_a_full_cache_pre_empts_requests_with_images_and_the_context_counts_them(model, coarse):
    with Runtime(model, projector=coarse, cache_tokens=512, context_length=384) as runtime:
        lists = [
            picture.messages(f"{number}: what colour?") for number in range(2) for picture in (RED, BLUE)
        ]
        runtime.blocking.complete_many(lists, max_tokens=1)  # Once both are encoded, all four run together.
        replies = runtime.blocking.complete_many(lists, regex=r" (Red|Blue)( \d){70}", temperature=0)
        assert [reply.content.split()[0] for reply in replies] == ["Red", "Blue"] * 2
        assert (runtime.stats().preemptions > 0, runtime.stats().encoded_images) == (True, 2)
        with pytest.raises(ContextOverflow):
            runtime.blocking.chat("", [image_from_bytes(RED.png)] * 7)


@pytest.mark.anyio
async def test_text_streams_beside_an_image_and_cancelling_stops_the_encoder(runtime):
    before = runtime.stats().encoded_images
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.llm.complete, colour("pink").messages())
        while not runtime.stats().active_requests:
            await anyio.sleep(0.001)
        text = "".join([piece async for piece in runtime.llm.stream_raw("Count:", regex=r"(\d ){3}")])
        assert len(text) == 6 and runtime.stats().encoded_images == before
        tasks.cancel_scope.cancel()
    reply = await runtime.llm.complete(colour("black").messages(), **GREEDY)
    assert "black" in reply.content.lower() and runtime.stats().encoded_images == before + 1


def test_tools_and_schemas_work_with_images_and_a_tool_can_return_one(runtime):
    def paint(colour: Literal["red", "blue"]):
        """Paint in a colour."""

    llm = runtime.blocking
    assert llm.complete(BLUE.messages(), schema=Literal["red", "blue"], temperature=0).parsed == "blue"
    called = llm.complete(RED.messages(), tools=[paint], tool_choice="paint", temperature=0)
    assert called.tool_calls[0].arguments == {"colour": "red"}
    result = {
        "role": "tool",
        "tool_call_id": called.tool_calls[0].id,
        "content": [image_from_bytes(BLUE.png)],
    }
    question = {"role": "user", "content": BLUE.question}
    assert BLUE.is_answered_by(llm.complete([question, called.message, result, question], **GREEDY).content)


def test_each_wire_format_takes_an_inline_image(runtime):
    block = image_from_bytes(RED.png)
    url, question = f"data:image/png;base64,{block['source']['data']}", text(RED.question)
    with serving(runtime) as server:
        chat = server.chat(
            messages=[
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
            ],
            **GREEDY,
        )
        parts = [{"type": "input_image", "image_url": url}, question | {"type": "input_text"}]
        response = server.openai.responses.create(
            model="a", input=[{"role": "user", "content": parts}], temperature=0
        )
        message = server.anthropic.messages.create(
            model="a", max_tokens=10, messages=RED.messages(), extra_body={"temperature": 0}
        )
    assert all(
        map(
            RED.is_answered_by,
            (chat.choices[0].message.content, response.output_text, message.content[0].text),
        )
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 1)])
def test_any_shape_has_a_layout(runtime, size):
    Image.new("RGB", size).save(data := io.BytesIO(), "PNG")
    assert (
        runtime.blocking.count_tokens([{"role": "user", "content": [image_from_bytes(data.getvalue())]}]) > 64
    )


def test_what_cannot_be_shown_is_a_clear_error(runtime, chat_model, model, coarse, tmp_path):
    with pytest.raises(ValueError, match="damaged"):
        runtime.blocking.chat("", [image_from_bytes(RED.png[:100])])
    with pytest.raises(UnsupportedContent, match="fetches no URL"):
        runtime.blocking.chat("", [image_from_url("http://127.0.0.1/a.png")])
    with Runtime(chat_model) as blind, pytest.raises(UnsupportedContent, match="text only"):
        blind.blocking.complete(RED.messages())
    damaged = edited(coarse, tmp_path / "mmproj.gguf", "clip.vision.patch_size", 0)
    for wrong in (chat_model, damaged):
        with Runtime(model, projector=wrong) as other:
            assert other.blocking.chat("", "Hi", max_tokens=1)  # Text pays nothing for the projector.
            with pytest.raises(ModelLoadError, match=wrong.name):
                other.blocking.complete(RED.messages())


@pytest.mark.parametrize(
    ("question", "cause"),
    [("mtmd_decode_use_mrope", "position dimensions"), ("mtmd_decode_use_non_causal", "both directions")],
)
def test_a_model_that_needs_more_than_rows_is_refused_by_name(model, coarse, monkeypatch, question, cause):
    monkeypatch.setattr(projector._mtmd(), question, lambda *_: True)  # No such weights can be downloaded.
    with (
        Runtime(model, projector=coarse) as other,
        pytest.raises(UnsupportedContent, match=f"llama model: .*{cause}"),
    ):
        other.blocking.complete(RED.messages())


@pytest.mark.anyio
@pytest.mark.parametrize("sight", ["yes", "no", "refuses"])
async def test_an_agent_is_shown_a_tools_image_or_told_of_it(sight):
    def screenshot():
        """Take a screenshot."""
        return [text("The screen."), image_from_bytes(RED.png)]

    refusal = [UnsupportedContent("no images")] * (sight == "refuses")
    backend = ScriptedBackend([ToolCall("1", "screenshot", {}), *refusal, "Done."])
    backend.takes_images = sight != "no"
    async with Runtime(backends={"own": backend}) as runtime:
        assert await react(runtime.context(tools=[screenshot]), "s", "u") == "Done."
    shown = [text("The screen.\n[image]"), image_from_bytes(RED.png)]
    content = backend.requests[-1].messages[-1]["content"]
    assert content == shown if sight == "yes" else content.endswith("[image content, not shown]")
