import copy
import io

import pytest
from PIL import Image

from apollia_core import image_from_bytes, image_from_path, image_from_url, text
from apollia_core.llm.messages import normalise

CALL = {"id": "c1", "type": "function", "function": {"name": "locate", "arguments": {"order": "A-17"}}}
CANONICAL = [
    {"role": "system", "content": "Track.\n\nBe brief."},
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "Hm."},
    {"role": "tool", "tool_call_id": "c1", "name": "locate", "content": "lost", "is_error": True},
    {"role": "user", "content": "And now?"},
]
OPENAI = [
    {"role": "developer", "content": "Track.\n\nBe brief."},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm.",
        "tool_calls": [CALL | {"function": {"name": "locate", "arguments": '{"order": "A-17"}'}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "lost", "is_error": True},
    {"role": "user", "content": [text("And now?")]},
]
ANTHROPIC = [
    {"role": "system", "content": [text("Track."), text("Be brief.")]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "s"},
            {"type": "tool_use", "id": "c1", "name": "locate", "input": {"order": "A-17"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "c1", "content": [text("lost")], "is_error": True},
            text("And now?"),
        ],
    },
]


def picture(kind):
    Image.new("RGB", (2, 2)).save(data := io.BytesIO(), kind)
    return data.getvalue()


@pytest.mark.parametrize("messages", [CANONICAL, OPENAI, ANTHROPIC])
def test_every_shape_gives_the_same_messages_and_is_left_untouched(messages):
    before = copy.deepcopy(messages)
    assert normalise(messages) == CANONICAL
    assert messages == before


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hi", "must be a dict"),
        ({"content": "Hi"}, "role must be"),
        ({"role": "robot", "content": "Hi"}, "'robot'"),
        ({"role": "user"}, "content is missing"),
        ({"role": "assistant"}, "content is missing"),
        ({"role": "user", "content": 3}, "not int"),
        ({"role": "user", "content": []}, "empty"),
        ({"role": "user", "content": "\ud800"}, "surrogates"),
        ({"role": "user", "content": [{"type": "audio"}]}, "'audio'"),
        ({"role": "user", "content": [{"type": "text"}]}, "'text' must be a str"),
        ({"role": "user", "content": [{"type": "image"}]}, "needs a base64 or URL"),
        ({"role": "system", "content": [image_from_url("https://example.com/a.png")]}, "only text"),
        ({"role": "tool", "tool_call_id": "c9", "content": ""}, "'c9' matches no earlier"),
        (
            {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "f", "arguments": "{"}}]},
            "not JSON",
        ),
        (
            {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "f", "arguments": "[1]"}}]},
            "a dict",
        ),
    ],
)
def test_a_bad_message_is_named_with_its_fault(message, cause):
    with pytest.raises(ValueError, match=rf"messages\[1\]: .*{cause}"):
        normalise([{"role": "user", "content": "Hi"}, message])


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_an_images_type_comes_from_its_content(kind, tmp_path):
    (path := tmp_path / "PHOTO.BMP").write_bytes(picture(kind))
    block = image_from_path(path)
    assert block["source"]["media_type"] == f"image/{kind}"
    assert image_from_bytes(picture(kind), "image/png") == block
    data_url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{block['source']['data']}"}}
    assert normalise([{"role": "user", "content": [data_url]}])[0]["content"] == [block]


def test_what_is_no_image_is_refused(tmp_path):
    (path := tmp_path / "notes.png").write_text("Not a picture")
    with pytest.raises(ValueError, match=r"notes\.png is not a PNG"):
        image_from_path(path)
    with pytest.raises(ValueError, match="image/"):
        image_from_bytes(picture("png"), "text/plain")
    with pytest.raises(ValueError, match="image_from_path"):
        image_from_url("photo.png")
