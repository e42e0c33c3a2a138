"""`/v1/embeddings`."""

from __future__ import annotations

import base64
from typing import Any, Literal

from apollia_core.runtime import Runtime
from apollia_core.serve.bodies import Fields
from apollia_core.serve.parts import ApiError, Part, document, unsupported
from apollia_core.serve.settings import Settings
from apollia_core.types import Usage

MAX_INPUTS = 2048  # OpenAI's limit, so clients already keep to it.


class EmbeddingRequest(Fields):
    model: str | None = None
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    # Not OpenAI's. The values are those of Voyage, NVIDIA and Cohere.
    input_type: Literal["query", "search_query", "document", "passage", "search_document"] = "document"

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            raise unsupported(
                "input",
                "token ids are another model's: send text (in LangChain, check_embedding_ctx_length=False)",
            )
        is_list = isinstance(texts, list) and 1 <= len(texts) <= MAX_INPUTS
        if not is_list or not all(isinstance(text, str) and text for text in texts):
            message = f"input must be a non-empty string, or a list of 1 to {MAX_INPUTS} of them"
            raise ApiError(400, message, param="input")
        return list(texts)


async def answer(runtime: Runtime, settings: Settings, body: bytes) -> Part:
    request = EmbeddingRequest.read(body)
    texts, embedder = request.texts(), runtime.embedder()
    if request.dimensions is not None and request.dimensions != (own := (await embedder.embed([])).shape[1]):
        raise unsupported("dimensions", f"this model's vectors have {own}, and cannot be shortened")
    is_query = request.input_type.endswith("query")
    vectors, tokens = await embedder.embed_counted(texts, kind="query" if is_query else "document")
    if request.encoding_format == "base64":
        rows = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4", copy=False)]
    else:
        rows = vectors.tolist()
    return document(
        {
            "object": "list",
            "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)],
            "model": settings.embedding_model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        },
        Usage(tokens),
    )
