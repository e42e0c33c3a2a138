"""Generated pictures, each with a question and the words of a right answer."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from apollia_core.llm.content import image_from_bytes
from apollia_core.types import Message

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
_SIZE = 768, 192  # SmolVLM cuts this into four tiles, and a square into sixteen.
_NUMBERS = ("one", "two", "three", "four")


@dataclass(frozen=True)
class Picture:
    png: bytes
    question: str
    answers: tuple[str, ...]

    def messages(self, question: str | None = None) -> list[Message]:
        content: list[Any] = [image_from_bytes(self.png), {"type": "text", "text": question or self.question}]
        return [{"role": "user", "content": content}]

    def is_answered_by(self, reply: str) -> bool:
        return any(answer in reply.lower() for answer in self.answers)


def colour(name: str) -> Picture:
    return Picture(_png(Image.new("RGB", _SIZE, name)), "What colour is this image?", (name,))


def printed(word: str) -> Picture:
    image = Image.new("RGB", _SIZE, "white")
    ImageDraw.Draw(image).text((60, 40), word, "black", ImageFont.load_default(96))
    return Picture(_png(image), "What is written in this image?", (word.lower(),))


def circles(count: int) -> Picture:
    image = Image.new("RGB", _SIZE, "white")
    for number in range(count):
        ImageDraw.Draw(image).circle((96 + 192 * number, 96), 60, "red")
    return Picture(_png(image), "How many red circles are there?", (str(count), _NUMBERS[count - 1]))


def ten_pictures() -> list[Picture]:
    return [
        *map(colour, ("red", "blue", "green", "yellow")),
        *map(printed, ("PARCEL", "Orange", "4471")),
        *map(circles, (1, 2, 3)),
    ]


def _png(image: Image.Image) -> bytes:
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()
