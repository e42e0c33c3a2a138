"""`Conversation`: a history that outlives one call of `react`, and its process."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from apollia_core.errors import CorruptFile
from apollia_core.llm.messages import Normalised, normalise
from apollia_core.types import NO_USAGE, Message, ToolCall, Usage

FORMAT_VERSION = 1


@dataclass(slots=True)
class Checked:
    """Messages in the backends' shape, and about how many tokens they take."""

    messages: Normalised = field(default_factory=Normalised)
    weight: int = 0


@dataclass
class Conversation:
    """Give it to `react` as `history=`, to one call at a time.

    `messages` is what the model is sent, and shrinks when it is compacted. `transcript` keeps every message
    that `react` added. `usage` is the total of its calls, summaries included. `pending` holds the calls that
    wait for approval, and `outputs` the long results that the messages name by their path.
    """

    messages: list[Message] = field(default_factory=list)
    usage: Usage = NO_USAGE
    transcript: list[Message] = field(default_factory=list, repr=False)
    pending: list[ToolCall] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.checked = Checked()  # `messages` as `react` left them, so that the next turn need not read them

    def to_dict(self) -> dict[str, Any]:
        """Everything, as JSON data."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The reverse of `to_dict`. Anything else is a `ValueError`."""
        import pydantic

        from apollia_core.schemas.validation import describe_errors

        if not isinstance(data, Mapping) or "format_version" not in data:
            raise ValueError("it is not a saved conversation")
        if (version := data["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"its format is {version!r}, and this version reads {FORMAT_VERSION}")
        if missing := cls().to_dict().keys() - data.keys():
            raise ValueError(f"it has no {min(missing)!r}")
        try:
            conversation = pydantic.TypeAdapter(cls).validate_python(data)
        except pydantic.ValidationError as error:
            raise ValueError(describe_errors(error)) from None
        normalise(conversation.messages)
        return conversation

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that only its owner can read. It replaces an older one in one step."""
        target = Path(path).expanduser().resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, "conversation.json")
            draft.touch(mode=0o600)
            with draft.open("w", encoding="ascii") as file:
                json.dump(self.to_dict(), file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. A damaged file, or one of another version, is a `CorruptFile`."""
        try:
            return cls.from_dict(json.loads(Path(path).expanduser().read_bytes()))
        except (ValueError, RecursionError) as error:
            raise CorruptFile(f"{path} cannot be loaded: {error}") from None
