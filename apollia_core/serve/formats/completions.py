"""`/v1/completions`: a prompt with no chat template."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from apollia_core.llm.batches import with_own_seeds
from apollia_core.llm.proxy import LlmProxy
from apollia_core.llm.request import Options
from apollia_core.llm.stream import LlmStream
from apollia_core.schemas.limits import MAX_REPLIES
from apollia_core.serve.bodies import Json
from apollia_core.serve.formats.chat import ChatWriter, WithChoices
from apollia_core.serve.parts import ApiError
from apollia_core.types import LlmResponse, TokenLogprob


class CompletionRequest(WithChoices):
    neutral: ClassVar[Json] = WithChoices.neutral | {"best_of": 1, "echo": False, "suffix": ""}

    prompt: Any
    logprobs: int | None = None

    def conversation(self) -> list[Json]:
        return []

    def writer(self, model: str) -> ChatWriter:
        return _Writer(model, self)

    def streams(self, llm: LlmProxy) -> list[LlmStream]:
        is_several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_several else [self.prompt]
        if len(prompts) * self.n > MAX_REPLIES:
            raise ApiError(400, f"a request can ask for at most {MAX_REPLIES} replies", param="prompt")
        options = self.options() | Options(logprobs=self.logprobs is not None, top_logprobs=self.logprobs)
        return [
            llm.stream_raw(prompt, **each) for prompt in prompts for each in with_own_seeds(options, self.n)
        ]


class _Writer(ChatWriter):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: WithChoices) -> None:
        super().__init__(model, request)
        self._characters = Counter[int]()

    def _message(self, response: LlmResponse) -> Json:
        return {"text": response.content}

    def _delta(self, choice: int, delta: Json) -> Json:
        return {"text": delta.get("content", "")}

    def _logprobs(self, choice: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._characters[choice])
            self._characters[choice] += sum(byte & 0xC0 != 0x80 for byte in token.utf8)
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.token: other.logprob for other in token.top} for token in tokens],
            "text_offset": offsets,
        }
