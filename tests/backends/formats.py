"""Each provider's documented wire format: how a reply is streamed, and what a valid request is.

Requests are checked against the types of the provider's own SDK, and so are the replies that we play.
"""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import TypeAdapter

adapter = functools.cache(TypeAdapter)
EXTENSIONS = ("top_k", "min_p", "chat_template_kwargs", "thinking_budget_tokens", "thinking_token_budget")
SIGNATURE = "U0lHTkVE"


@dataclass
class Reply:
    """What the model says, in no provider's terms. A call is `(name, arguments)`; a str is sent as it is."""

    text: str = "Hello there, world."
    calls: list = field(default_factory=list)
    reasoning: str = ""
    cut_off: bool = False
    ending: str = ""  # a stop reason in the provider's own words
    prompt_tokens: int = 100
    cached_tokens: int = 0
    completion_tokens: int = 7

    @property
    def pieces(self):
        return re.findall(r"\s*\S+", self.text)

    @property
    def written_calls(self):
        return [(name, args if isinstance(args, str) else json.dumps(args)) for name, args in self.calls]


def check_typed_dict(kind, value):
    """Pydantic validates an `Iterable` only as it is read, and drops unknown keys: read all, then compare."""

    def read(node):
        if isinstance(node, dict):
            return {key: read(item) for key, item in node.items()}
        return [read(item) for item in node] if isinstance(node, list | tuple | Iterator) else node

    assert read(adapter(kind).validate_python(value)) == value


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class Format:
    content_type = "text/event-stream"
    ending = ""

    def frame(self, event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n"


class Messages(Format):
    overflow = "prompt is too long: 5000 tokens > 4096 maximum"

    def check_request(self, path, body):
        from anthropic.types.message_create_params import MessageCreateParamsStreaming

        assert path == "/v1/messages"
        # Older models take these, which the SDK no longer names.
        own = {name: value for name, value in body.items() if name not in ("temperature", "top_p", "top_k")}
        check_typed_dict(MessageCreateParamsStreaming, own)
        assert not any(
            tool["input_schema"].keys() & {"anyOf", "oneOf", "allOf"} for tool in body.get("tools", ())
        )
        assert json.dumps(body).count('"cache_control"') <= 4
        assert all(re.fullmatch(r"[\w-]{1,64}", tool["name"]) for tool in body.get("tools", ()))
        waiting = []
        for turn in body["messages"]:
            answered = [block.get("tool_use_id") for block in turn["content"]]
            assert answered[: len(waiting)] == waiting, "results must open the next turn"
            waiting = [block["id"] for block in turn["content"] if block["type"] == "tool_use"]
            assert all(block.get("text", "x").strip() for block in turn["content"])

    def check_event(self, event):
        from anthropic.types import RawMessageStreamEvent

        if event["type"] != "ping":
            adapter(RawMessageStreamEvent).validate_python(event)

    def events(self, reply):
        usage = {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
        yield {"type": "message_start", "message": message | {"usage": usage}}
        yield {"type": "ping"}
        blocks = []
        if reply.reasoning:
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(reply.reasoning)]
            deltas.append({"type": "signature_delta", "signature": SIGNATURE})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if reply.text:
            blocks.append(
                ({"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in reply.pieces])
            )
        for number, (name, arguments) in enumerate(reply.written_calls):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
            blocks.append(({"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        reason = "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn"
        usage = {"output_tokens": reply.completion_tokens, "input_tokens": None}
        yield {"type": "message_delta", "delta": {"stop_reason": reply.ending or reason}, "usage": usage}
        yield {"type": "message_stop"}

    def error(self, status, message):
        kind = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
        return {"type": "error", "error": {"type": kind.get(status, "overloaded_error"), "message": message}}

    stream_error = error


class Chat(Format):
    ending = "data: [DONE]\n\n"
    overflow = (
        "This model's maximum context length is 4096 tokens. However, your messages resulted in 5000 tokens."
    )

    def check_request(self, path, body):
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

        assert path == "/v1/chat/completions"
        # Other servers' additions are outside OpenAI's types.
        messages = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in body["messages"]]
        own = {k: v for k, v in body.items() if k not in EXTENSIONS}
        check_typed_dict(CompletionCreateParamsStreaming, own | {"messages": messages})
        assert all(re.fullmatch(r"[\w-]{1,64}", t["function"]["name"]) for t in body.get("tools", ()))

    def check_event(self, event):
        from openai.types.chat import ChatCompletionChunk

        ChatCompletionChunk.model_validate(event)

    def events(self, reply):
        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}

        def chunk(reason=None, **delta):
            return head | {
                "choices": [
                    {"index": 0, "delta": delta, "finish_reason": reason and (reply.ending or reason)}
                ]
            }

        yield chunk(role="assistant", content="")
        if reply.reasoning:
            yield chunk(reasoning_content=reply.reasoning)
        yield from (chunk(content=piece) for piece in reply.pieces)
        calls = list(enumerate(reply.written_calls))
        for index, (name, _) in calls:
            start = {"index": index, "id": f"call_{index}", "type": "function", "function": {"name": name}}
            yield chunk(tool_calls=[start])
        for half in (0, 1):
            for index, (_, arguments) in calls:
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": halves(arguments)[half]}}])
        yield chunk("length" if reply.cut_off else "tool_calls" if calls else "stop")
        usage = {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        yield head | {"choices": [], "usage": usage}

    def error(self, status, message):
        kind = "server_error" if status >= 429 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    stream_error = error

    def embeddings(self, path, body):
        from openai.types import EmbeddingCreateParams

        check_typed_dict(EmbeddingCreateParams, body)
        rows = [
            {"object": "embedding", "index": i, "embedding": vector(t)} for i, t in enumerate(body["input"])
        ]
        usage = {"prompt_tokens": len(rows), "total_tokens": len(rows)}
        return {"object": "list", "model": body["model"], "data": rows[::-1], "usage": usage}


class Responses(Chat):
    ending = ""

    def check_request(self, path, body):
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

        assert path == "/v1/responses"
        check_typed_dict(ResponseCreateParamsStreaming, body)
        assert body["store"] is False
        assert all(re.fullmatch(r"[\w-]{1,64}", tool["name"]) for tool in body.get("tools", ()))

    def check_event(self, event):
        from openai.types.responses import ResponseStreamEvent

        adapter(ResponseStreamEvent).validate_python(event)

    def events(self, reply):
        place = {"sequence_number": 0, "output_index": 0}
        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "output": []}
        response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        yield {"type": "response.created", "sequence_number": 0, "response": response}
        if reply.reasoning:
            item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "PARTIAL"}
            yield {"type": "response.output_item.added", **place, "item": item}
            delta = {"item_id": "rs_1", "summary_index": 0, "delta": reply.reasoning}
            yield {"type": "response.reasoning_summary_text.delta", **place, **delta}
            yield {
                "type": "response.output_item.done",
                **place,
                "item": item | {"encrypted_content": SIGNATURE},
            }
        if reply.text:
            for piece in reply.pieces:
                delta = {"item_id": "msg_1", "content_index": 0, "delta": piece, "logprobs": []}
                yield {"type": "response.output_text.delta", **place, **delta}
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
            item |= {"content": content, "phase": "commentary" if reply.calls else "final_answer"}
            yield {"type": "response.output_item.done", **place, "item": item}
        for number, (name, arguments) in enumerate(reply.written_calls):
            item = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}", "name": name}
            item |= {"arguments": arguments, "status": "incomplete" if reply.cut_off else "completed"}
            yield {"type": "response.output_item.done", **place, "item": item}
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 2},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        status = "incomplete" if reply.cut_off else "completed"
        details = {"reason": "max_output_tokens"} if reply.cut_off else None
        response = response | {"status": status, "incomplete_details": details, "usage": usage}
        yield {"type": f"response.{status}", "sequence_number": 0, "response": response}

    def stream_error(self, status, message):
        error = {"code": "server_error" if status >= 429 else "invalid_prompt", "message": message}
        return {
            "type": "response.failed",
            "sequence_number": 0,
            "response": {"status": "failed", "error": error},
        }


class Gemini(Format):
    overflow = "The input token count (5000) exceeds the maximum number of tokens allowed (4096)."

    def check_request(self, path, body):
        from google.genai import types

        assert re.search(r"/publishers/google/models/[\w.-]+:streamGenerateContent\?alt=sse$", path)
        kinds = {
            "contents": list[types.Content],
            "systemInstruction": types.Content,
            "generationConfig": types.GenerationConfig,
            "tools": list[types.Tool],
            "toolConfig": types.ToolConfig,
        }
        for key, value in body.items():  # These models forbid unknown fields.
            adapter(kinds[key]).validate_json(json.dumps(value))
        waiting = 0
        for turn in body["contents"]:
            assert sum("functionResponse" in part for part in turn["parts"]) == waiting
            calls = [part for part in turn["parts"] if "functionCall" in part]
            assert not calls or "gemini-3" not in path or "thoughtSignature" in calls[0]
            waiting = len(calls)

    def check_event(self, event):
        from google.genai import types

        types.GenerateContentResponse.model_validate_json(json.dumps(event))

    def events(self, reply):
        def chunk(parts, **candidate):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}]}

        if reply.reasoning:
            yield chunk([{"text": reply.reasoning, "thought": True}])
        yield from (chunk([{"text": piece}]) for piece in reply.pieces)
        broken = any(isinstance(arguments, str) for _, arguments in reply.calls)
        parts = [] if broken else [{"functionCall": {"name": n, "args": a}} for n, a in reply.calls]
        if parts:
            parts[0]["thoughtSignature"] = SIGNATURE
        usage = {
            "promptTokenCount": reply.prompt_tokens,
            "cachedContentTokenCount": reply.cached_tokens,
            "candidatesTokenCount": reply.completion_tokens - 2,
            "thoughtsTokenCount": 2,
        }
        reason = "MALFORMED_FUNCTION_CALL" if broken else "MAX_TOKENS" if reply.cut_off else "STOP"
        yield chunk(parts or [{"text": ""}], finishReason=reason) | {"usageMetadata": usage}

    def error(self, status, message):
        name = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED"}
        return {"error": {"code": status, "message": message, "status": name.get(status, "UNAVAILABLE")}}

    stream_error = error

    def embeddings(self, path, body):
        if path.endswith(":embedContent"):
            assert body["embedContentConfig"] == {"autoTruncate": False}
            values = vector(body["content"]["parts"][0]["text"])
            return {"embedding": {"values": values}, "usageMetadata": {"promptTokenCount": 1}}
        assert body["parameters"] == {"autoTruncate": False}
        rows = [{"values": vector(i["content"]), "statistics": {"token_count": 1}} for i in body["instances"]]
        return {"predictions": [{"embeddings": row} for row in rows]}


class OllamaChat(Format):
    content_type = "application/x-ndjson"
    overflow = "the input length exceeds the context length"

    def frame(self, event):
        return json.dumps(event, ensure_ascii=False) + "\n"

    def check_request(self, path, body):
        from ollama._types import ChatRequest

        assert path == "/api/chat"
        assert body["truncate"] is False and body["shift"] is False
        assert body.keys() - ChatRequest.model_fields.keys() == {"truncate", "shift"}
        messages = [
            m | {"images": [{"value": data} for data in m.get("images", ())]} for m in body["messages"]
        ]
        ChatRequest.model_validate(body | {"messages": messages})

    def check_event(self, event):
        from ollama import ChatResponse

        ChatResponse.model_validate(event)

    def events(self, reply):
        def chunk(**message):
            return {"model": "m", "message": {"role": "assistant", "content": "", **message}, "done": False}

        if reply.reasoning:
            yield chunk(thinking=reply.reasoning)
        yield from (chunk(content=piece) for piece in reply.pieces)
        for name, arguments in reply.calls:
            yield chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}}])
        counts = {"prompt_eval_count": reply.prompt_tokens, "eval_count": reply.completion_tokens}
        yield chunk() | {"done": True, "done_reason": "length" if reply.cut_off else "stop", **counts}

    def error(self, status, message):
        return {"error": message}

    stream_error = error

    def embeddings(self, path, body):
        assert body["truncate"] is False
        return {
            "embeddings": [vector(text) for text in body["input"]],
            "prompt_eval_count": len(body["input"]),
        }


def vector(text):
    return [float(len(text)), 1.0]
