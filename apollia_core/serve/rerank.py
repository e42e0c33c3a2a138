"""`/v1/rerank`, in the shape that Cohere, Jina, vLLM and llama-server share."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from apollia_core.embedding.reranker import best_first
from apollia_core.runtime import Runtime
from apollia_core.serve.bodies import Fields
from apollia_core.serve.embeddings import MAX_INPUTS
from apollia_core.serve.parts import ApiError, Part, document
from apollia_core.serve.settings import Settings
from apollia_core.types import Usage


class RerankRequest(Fields):
    model: str | None = None
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False

    def texts(self) -> list[str]:
        texts = []
        for position, each in enumerate(self.documents):
            text = each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each
            if not isinstance(text, str):
                raise ApiError(
                    400, f'document {position} must be a string, or {{"text": a string}}', param="documents"
                )
            texts.append(text)
        return texts


async def answer(runtime: Runtime, settings: Settings, body: bytes) -> Part:
    request = RerankRequest.read(body)
    texts = request.texts()
    scores, tokens = await runtime.reranker().score_counted(request.query, texts)
    results = [
        {"index": row, "relevance_score": score}
        | ({"document": {"text": texts[row]}} if request.return_documents else {})
        for row, score in best_first(scores, request.top_n)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return document(
        {"object": "list", "model": settings.rerank_model, "results": results, "usage": usage}, Usage(tokens)
    )
