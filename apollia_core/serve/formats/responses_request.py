"""A request of OpenAI's Responses API. Nothing is stored, so each holds the whole conversation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field

from apollia_core.backends.wire import closed_object
from apollia_core.llm.request import Options
from apollia_core.serve.bodies import Fields, Json, Objects, without_nulls
from apollia_core.serve.formats import codec
from apollia_core.serve.formats.responses import ResponsesWriter
from apollia_core.serve.parts import unsupported

_FREE_TEXT = closed_object(input={"type": "string"})


class Reasoning(Fields):
    ignored: ClassVar[frozenset[str]] = frozenset({"summary", "generate_summary", "context"})
    neutral: ClassVar[Json] = {"mode": "standard"}

    effort: codec.AnyEffort | None = None


class Text(Fields):
    ignored: ClassVar[frozenset[str]] = frozenset({"verbosity"})

    format: Json = Field(default_factory=lambda: {"type": "text"})


class ResponsesRequest(codec.Generation):
    ignored: ClassVar[frozenset[str]] = frozenset({"stream_options", "max_tool_calls"})  # of hosted tools
    neutral: ClassVar[Json] = codec.Generation.neutral | {
        "background": False,
        "context_management": [],
        **dict.fromkeys(("background_options", "image", "moderation", "prompt")),
    }

    input: str | Objects = ""
    instructions: str | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: codec.TokenLimit | None = None
    reasoning: Json = Field(default_factory=dict)
    text: Json = Field(default_factory=dict)
    include: list[str] = Field(default_factory=list)
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # Either way, a prompt that is too long is refused.
    previous_response_id: str | None = None
    conversation_id: str | Json | None = Field(default=None, alias="conversation")

    def writer(self, model: str) -> ResponsesWriter:
        shown = self.model_dump(
            include={
                "instructions",
                "tool_choice",
                "parallel_tool_calls",
                "temperature",
                "top_p",
                "max_output_tokens",
            }
        )
        tools = [
            {"parameters": None, "strict": None} | t if t.get("type") == "function" else t for t in self.tools
        ]
        origins = {tool["name"]: origin for tool, origin in self._offered}
        return ResponsesWriter(model, shown | {"tools": tools}, origins)

    def conversation(self) -> list[Json]:
        if self.previous_response_id or self.conversation_id:
            name = "previous_response_id" if self.previous_response_id else "conversation"
            raise unsupported(name, "this server stores nothing: send the earlier items in input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            _add(messages, without_nulls(item), f"input[{index}]")
        return messages

    def options(self) -> Options:
        form = Text.of(self.text).format
        own = Options(
            schema=codec.schema_of(form.get("type"), form, "text.format"),
            max_tokens=codec.least_limit(self.max_output_tokens),
            logprobs="message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
        )
        effort = codec.effort_options(Reasoning.of(self.reasoning).effort)
        return super().options() | own | self._tool_options() | effort

    @cached_property
    def _offered(self) -> list[tuple[Json, Json]]:
        """Each tool as a descriptor, and the fields by which the client knows its calls."""
        return [offered for tool in self.tools for offered in _tools_in(without_nulls(tool))]

    def _tool_options(self) -> Options:
        tools = [tool for tool, _ in self._offered]
        match self.tool_choice:
            case str(choice) if choice in codec.TOOL_MODES:
                pass
            case {"type": "function" | "custom", "name": str(name), **rest}:
                return codec.calling(tools, _full_name({"namespace": rest.get("namespace"), "name": name}))
            case {"type": "allowed_tools", "mode": "auto" | "required" as choice, "tools": list(allowed)}:
                tools = codec.only(tools, {_full_name(tool) for tool in allowed if isinstance(tool, dict)})
            case _:
                raise unsupported("tool_choice", "give auto, none, required, a function or allowed_tools")
        return Options(tools=tools, tool_choice=choice, parallel_tool_calls=self.parallel_tool_calls)


def _full_name(fields: Json) -> str:
    return ".".join(str(fields[key]) for key in ("namespace", "name") if fields.get(key))


def _tools_in(tool: Json, namespace: str = "") -> Iterator[tuple[Json, Json]]:
    origin = {"name": tool.get("name"), **({"namespace": namespace} if namespace else {})}
    named = codec.descriptor(tool) | {"name": _full_name(origin)}
    match tool:
        case {"type": "function", "name": str()}:
            yield named, origin | {"type": "function_call"}
        case {"type": "custom", "name": str()}:  # Its input is free text, which models write as an argument.
            form = tool.get("format")
            if isinstance(form, dict) and "definition" in form:
                named["description"] = (
                    f"{named['description']}\nThe input has this grammar:\n{form['definition']}"
                )
            yield named | {"parameters": _FREE_TEXT}, origin | {"type": "custom_tool_call"}
        case {"type": "namespace", "name": str(name), "tools": list(tools)} if not namespace:
            for inner in tools:
                yield from _tools_in(without_nulls(inner) if isinstance(inner, dict) else {}, name)
        case _:
            why = f"this server runs no tool itself, and {tool.get('type')!r} is not a function: turn it off"
            raise unsupported("tools", why)


def _add(messages: list[Json], item: Json, param: str) -> None:
    """A reply is several items: its reasoning, its text and each call."""

    def reply(*, later_fields: tuple[str, ...] = ()) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later_fields)):
            messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
        return last

    match item:
        case {"type": "reasoning"}:
            parts = _content(item.get("content") or item.get("summary", ""), param)
            text = parts if isinstance(parts, str) else "\n\n".join(part.get("text", "") for part in parts)
            if text:
                reply(later_fields=("reasoning", "content", "tool_calls"))["reasoning"] = text
        case {"type": "function_call" | "custom_tool_call" as kind}:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input", "")}
            function = {"name": _full_name(item), "arguments": codec.earlier_arguments(arguments)}
            reply()["tool_calls"].append({"id": item.get("call_id"), "function": function})
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            output = _content(item.get("output", ""), param)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case {"role": "assistant"}:
            reply(later_fields=("content",))["content"] = _content(item.get("content", ""), param)
        case {"role": role}:
            messages.append({"role": role, "content": _content(item.get("content", ""), param)})
        case {"type": "item_reference"} | {"id": _}:
            raise unsupported(
                param, "this server stores nothing: send the item itself, or set store to false"
            )
        case _:
            raise unsupported(param, f"this server reads no item of type {item.get('type')!r}")


def _content(content: object, param: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [_part(part, param) for part in (content if isinstance(content, list) else [None])] or ""


def _part(part: object, param: str) -> Json:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", **rest}:
            return codec.inline_image(rest.get("image_url"), param)
    raise unsupported(param, "this server reads only text and images")
