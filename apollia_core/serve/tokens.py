"""Counting, tokenising and showing a prompt, in the shapes of llama-server, vLLM, OpenAI and Anthropic."""

from __future__ import annotations

from pydantic import AliasChoices, Field

from apollia_core.llm.messages import Normalised, normalise
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options, prepare
from apollia_core.serve.bodies import Fields
from apollia_core.serve.formats.chat_request import ChatRequest
from apollia_core.serve.formats.codec import Generation
from apollia_core.serve.parts import Part, document
from apollia_core.serve.replies import reading


class TokenizeRequest(Fields):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(
        default=False, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: list[int]


async def tokenize(llm: LlmProxy, body: bytes) -> Part:
    request = TokenizeRequest.read(body)
    tokens = await llm.tokenize(request.content, special=request.parse_special, add_bos=request.add_special)
    if not request.with_pieces:
        return document({"tokens": tokens, "count": len(tokens)})
    pieces = {token: await llm.detokenize([token]) for token in set(tokens)}
    return document(
        {"tokens": [{"id": token, "piece": pieces[token]} for token in tokens], "count": len(tokens)}
    )


async def detokenize(llm: LlmProxy, body: bytes) -> Part:
    text = await llm.detokenize(DetokenizeRequest.read(body).tokens)
    return document({"content": text, "prompt": text})


async def apply_template(llm: LlmProxy, body: bytes) -> Part:
    messages, options = await _call(ChatRequest, body)
    preview = await llm.preview(messages, **options)
    return document({"prompt": preview.text, "tokens": preview.tokens})


async def count(kind: type[Generation], llm: LlmProxy, body: bytes) -> Part:
    messages, options = await _call(kind, body)
    counted = {"input_tokens": await llm.count_tokens(messages, **options)}
    return document(
        counted if "messages" in kind.model_fields else counted | {"object": "response.input_tokens"}
    )


async def _call(kind: type[Generation], body: bytes) -> tuple[Normalised, Options]:
    def read() -> tuple[Normalised, Options]:
        request = kind.read(body)
        messages, options = normalise(request.conversation()), request.options()
        prepare(messages, options)  # Its slow checks are cached, so that they do not run on the loop.
        return messages, options

    return await reading(body, read)
