"""The values that cross layers: requests, the event stream of a reply, and responses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

JsonSchema: TypeAlias = dict[str, Any]

# Callers may use OpenAI's or Anthropic's shape. Backends see only this one:
#   {"role": "system" | "user", "content": str}    a user message with images holds a list of blocks
#   {"role": "assistant", "content": str}          with, where there is one:
#       "tool_calls": [{"id", "type": "function", "function": {"name", "arguments": dict}}]
#       "reasoning": str
#       "provider_state": see Finished
#   {"role": "tool", "tool_call_id": str, "name": str, "content": str, "is_error": bool}
#       and a list of blocks too, if the result holds images
Message: TypeAlias = dict[str, Any]

StopReason: TypeAlias = Literal["end_turn", "tool_use", "max_tokens", "stop_sequence", "refusal"]
Effort: TypeAlias = Literal["low", "medium", "high"]


class Default(float):
    """A number that nobody chose, and that a local model's own setting replaces."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """What a model is told about a tool."""

    name: str
    description: str
    input_schema: JsonSchema


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn. None leaves a setting to the backend."""

    temperature: float | None = Default(0.7)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class Pattern:
    """What a reply's text must be: one of some choices, or a match of a regex or a Lark grammar."""

    kind: Literal["choices", "regex", "grammar"]
    source: str = ""
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Request:
    """One validated call to a backend."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    tool_choice: str = "auto"  # or "required", "none", a tool's name
    parallel_tool_calls: bool = True
    schema: JsonSchema | None = None
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = None  # tokens
    describe_schema: bool = True
    stream_arguments: bool = False  # A backend that gives only whole calls may ignore it.
    unchosen: frozenset[str] = frozenset()  # fields above that the library set, and a provider may be spared
    # A backend is sent each of these only if its `features` has the name.
    logprobs: int | None = None  # how many alternatives to give with each token
    logit_bias: Mapping[int, float] | None = None
    pattern: Pattern | None = None
    raw_prompt: str | tuple[int, ...] | None = None  # in place of `messages`, with no template
    choice_probabilities: bool = False


@dataclass(frozen=True, slots=True)
class PromptPreview:
    """What a local model would read. An image's tokens are negative."""

    text: str
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `prompt_tokens` includes `cached_tokens`; a cost of None is unknown, not free."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = None

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
        )


NO_USAGE = Usage(cost_usd=0.0)  # where a total starts


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model finished writing."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class MalformedCall:
    """Call markup that was cut off or broken. It is never run."""

    text: str
    reason: str


@dataclass(slots=True)
class CallDelta:
    """A piece of a call's arguments, as JSON text. Its `ToolCall` follows, or else a `MalformedCall`."""

    id: str
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token, with the natural logarithm of the probability that the model gave it."""

    utf8: bytes  # It may be part of a character.
    logprob: float
    id: int | None = None  # Most providers do not say.
    top: tuple[TokenLogprob, ...] = ()  # the likeliest tokens at this place, best first

    @property
    def token(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(slots=True)
class LogprobsDelta:
    tokens: list[TokenLogprob]


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event of every reply."""

    stop_reason: StopReason
    usage: Usage
    # JSON data that the same backend needs back in later turns, such as signed reasoning.
    provider_state: dict[str, Any] | None = None
    stop_sequence: str | None = None
    probabilities: dict[str, float] | None = None  # of the choices


# `CallDelta` and `LogprobsDelta` come only if the request asks for them.
ReplyEvent: TypeAlias = (
    TextDelta | ReasoningDelta | CallDelta | ToolCall | MalformedCall | LogprobsDelta | Finished
)


@dataclass(slots=True)
class LlmResponse:
    """A whole reply."""

    content: str
    latency_ms: int
    usage: Usage
    backend: str
    stop_reason: StopReason
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    malformed_calls: list[MalformedCall] = field(default_factory=list)
    parsed: Any = None
    provider_state: dict[str, Any] | None = field(default=None, repr=False)
    first_token_ms: int = 0
    stop_sequence: str | None = None
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    probabilities: dict[str, float] | None = None

    @property
    def message(self) -> Message:
        """This reply, ready to append to `messages`."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in self.tool_calls
            ]
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.provider_state:
            message["provider_state"] = self.provider_state
        return message


@dataclass(frozen=True, slots=True)
class Optimisations:
    """Switches for measuring what each technique is worth. All are on by default."""

    prefix_sharing: bool = True
    forced_tokens: bool = True
    drafting: bool = True
    kernels: bool = True
    grammars: bool = True  # Off, nothing is constrained or forced. Replies are still parsed and validated.


@dataclass(slots=True)
class Stats:
    """The local engine's counters since it started, and its present load."""

    prefilled_tokens: int = 0  # prompt tokens that the model evaluated
    cached_tokens: int = 0  # prompt tokens found in the cache instead
    restored_tokens: int = 0  # tokens read from `prefix_cache_dir`
    generated_tokens: int = 0
    forced_tokens: int = 0  # generated tokens that a grammar dictated
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    forward_passes: int = 0
    evaluated_tokens: int = 0  # rows of all passes: prompts, replies and drafts
    preemptions: int = 0
    active_requests: int = 0  # running or queued
    queued_requests: int = 0
    cache_tokens_used: int = 0
    cache_tokens: int = 0
    threads: int = 0
    kernels: str = ""  # the instruction set of our kernels, or why llama.cpp's are in use
    kernel_share: float = 0.0  # of the multiplications in matrix products and attention, done by our kernels
    kernel_fallbacks: dict[str, float] = field(default_factory=dict)  # llama.cpp's share, by the reason
    prefix_reuse: bool = False
    drafting: Literal["on", "lone requests", "off"] = "off"  # Recurrent models draft for a lone request only.
    checkpoints: int = 0  # held now, for a model whose state cannot be cut at any token
    max_running: int = 0  # requests that can share a pass
    encoded_images: int = 0
