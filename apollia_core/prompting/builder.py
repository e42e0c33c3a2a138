"""Turns a request into prompt tokens."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field, replace
from itertools import takewhile

from apollia_core.errors import ContextOverflow, ModelLoadError, UnsupportedContent
from apollia_core.lanes import stop_if_cancelled
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.chat_format import ChatFormat
from apollia_core.prompting.pictures import PLACEHOLDER, Pictures, Segment, with_placeholders
from apollia_core.prompting.profiles import Profile, find_profile
from apollia_core.prompting.recognition import recognise
from apollia_core.prompting.schema_prompt import reply_instruction, with_instruction
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError, weight
from apollia_core.prompting.tokenising import Tokeniser
from apollia_core.prompting.turns import Turn
from apollia_core.toolcalls.dialects import FALLBACK, Dialect, Syntax
from apollia_core.types import PromptPreview, Request, ToolSpec

logger = logging.getLogger("apollia_core.prompt")

# Text averages about 4 characters a token, so a prompt past this bound is not worth tokenising.
_MAX_CHARACTERS_PER_TOKEN = 16
_ALWAYS_COUNTED = 200_000
_MOST_COUNTED = 10_000_000  # characters, in a text that is only counted
_EFFORT_BUDGETS = {"low": 512, "medium": 2048}  # tokens, for a template that knows no levels
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    dialect: Dialect  # has no syntaxes when no call is allowed, so that nothing is read as a call
    reasoning_open: bool = False
    may_reason: bool = False  # whether the reply can open a reasoning block itself
    # With tool_choice="none" the tools stay in the prompt, to keep it cached, and their markup is refused.
    forbidden: tuple[Syntax, ...] = ()
    begun: str = ""  # the text of a last message of the assistant's, which the reply continues
    thinking_budget: int | None = None
    end_of_thought: list[int] = field(default_factory=list)  # the tokens to add when that is spent
    segments: tuple[Segment, ...] = ()  # where its images are


class PromptBuilder:
    """Thread-safe."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        context_length: int,
        dialect: str | Dialect | None = None,
        profile: str | Profile | None = None,
        pictures: Pictures | None = None,
    ) -> None:
        self._pictures = pictures
        self._vocabulary = vocabulary
        self._tokeniser = Tokeniser(vocabulary)
        self._context_length = context_length
        source = model.metadata("tokenizer.chat_template")
        if not source:
            logger.warning("%s has no chat template; using ChatML", model.path)
        bos, eos = (
            vocabulary.piece(token).decode(errors="replace") if token >= 0 else ""
            for token in (vocabulary.bos, vocabulary.eos)
        )
        family = find_profile(model.metadata, profile)

        def format_of(source: str) -> ChatFormat:
            for pattern, replacement in family.template_edits:
                source = re.sub(pattern, replacement, source)
            try:
                template = ChatTemplate(source, bos_token=bos, eos_token=eos)
            except ChatTemplateError as error:
                raise ModelLoadError(f"cannot use {model.path}: {error}") from error
            return replace(recognise(template, dialect, vocabulary.markers), profile=family)

        self._chat = format_of(source or _CHATML)
        tool_source = model.metadata("tokenizer.chat_template.tool_use")
        self._tool_chat = format_of(tool_source) if tool_source else self._chat
        if self._tool_chat.is_recognised:
            logger.info("%s writes tool calls as %s", model.path, self._tool_chat.dialect.name)
        else:
            logger.info("%s has no known way to call tools; using a tool prompt", model.path)

    @property
    def tool_format(self) -> str:
        chat = self._tool_chat
        return chat.dialect.name if chat.is_recognised else f"{chat.dialect.name}, taught by a tool prompt"

    def build(self, request: Request) -> Prompt:
        if request.raw_prompt is not None:
            return self._raw(request.raw_prompt)
        _, prompt = self._render(request)
        self.check_length(len(prompt.tokens))
        return prompt

    def preview(self, request: Request) -> PromptPreview:
        """Even of a prompt that is too long to run."""
        text, prompt = self._render(request, is_run=False)
        return PromptPreview(PLACEHOLDER.sub("<image>", self._tokeniser.unguarded(text)), prompt.tokens)

    def tokenize(self, text: str, special: bool, add_bos: bool) -> list[int]:
        _check_countable(len(text))
        return self._tokeniser.tokenize(self._tokeniser.guarded(text, keep_markers=special), bos=add_bos)

    def check_length(self, tokens: int) -> None:
        if tokens >= self._context_length:
            raise self._overflow(tokens)

    def _check_characters(self, characters: int) -> None:
        if characters > _ALWAYS_COUNTED + _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise self._overflow(characters // 4, "about ")

    def _raw(self, prompt: str | tuple[int, ...]) -> Prompt:
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            tokens = self.tokenize(prompt, special=True, add_bos=True)
        else:
            tokens = list(self._vocabulary.checked(prompt))
        self.check_length(len(tokens))
        if not tokens:
            raise ValueError("the prompt has no tokens")
        return Prompt(tokens, replace(FALLBACK, syntaxes=()))

    def _render(self, request: Request, *, is_run: bool = True) -> tuple[str, Prompt]:
        tools = [[tool.name, tool.description, tool.input_schema] for tool in request.tools]
        messages = [{k: v for k, v in m.items() if k != "provider_state"} for m in request.messages]
        messages, files = with_placeholders(messages)
        schema = request.schema if request.describe_schema else None
        choices = request.pattern.choices if request.pattern and request.describe_schema else ()
        characters = weight([messages, tools, schema, choices], 1 << 40)
        (self._check_characters if is_run else _check_countable)(characters)

        chat = self._tool_chat if tools else self._chat
        messages, tools, schema, choices = self._tokeniser.guarded([messages, tools, schema, choices])
        turns = list(map(Turn.of, messages))
        begun = turns.pop() if turns and turns[-1].role == "assistant" and not turns[-1].calls else None
        if instruction := reply_instruction(schema, choices, chat.profile):
            turns = with_instruction(turns, instruction)
        thinking = False if begun and begun.text and not begun.reasoning else request.thinking
        variables = dict.fromkeys(("enable_thinking", "thinking"), thinking) | {
            "reasoning_effort": request.reasoning_effort
        }
        text = chat.render(
            turns, [ToolSpec(*t) for t in tools], **{k: v for k, v in variables.items() if v is not None}
        )
        dialect, (opener, closer) = chat.dialect, chat.dialect.reasoning
        reasoning_open = text.rstrip().endswith(opener)
        knows_reasoning = opener in chat.template.source or closer in chat.template.source
        may_reason = bool(dialect.answer_header) or (knows_reasoning and not text.rstrip().endswith(closer))
        end_of_thought = closer if dialect.answer_header else f"\n{closer}\n\n"
        if request.choice_probabilities:  # Its answer starts at once.
            begun = begun or Turn("assistant")
        if begun and (begun.text or request.choice_probabilities):
            if reasoning_open or (may_reason and begun.reasoning):
                text += ("" if reasoning_open else opener) + begun.reasoning + end_of_thought
            text += dialect.answer_header + begun.text
            reasoning_open = may_reason = False
            if dialect.answer_header:  # The answer has no further header, and so no call.
                dialect = replace(dialect, syntaxes=(), answer_header="")
        # A lead's last line break is a token of its own once a word follows it.
        tail = text[-1:] if (lead := chat.profile.answer_lead) and text.endswith(lead) else ""
        tokens, segments = self._tokens(text.removesuffix(tail), files, is_run)
        tokens += self._vocabulary.tokenize_continuation(tail) if tail else []
        if not tokens:
            raise ValueError("the model's chat template gives an empty prompt for these messages")

        budget = request.thinking_budget
        if budget is None and "reasoning_effort" not in chat.template.source:
            budget = _EFFORT_BUDGETS.get(request.reasoning_effort or "")
        is_budgeted = budget is not None and (may_reason or reasoning_open)
        may_call = bool(tools) and request.tool_choice != "none"
        return text, Prompt(
            tokens,
            dialect if may_call else replace(dialect, syntaxes=()),
            reasoning_open=reasoning_open,
            may_reason=may_reason,
            forbidden=dialect.syntaxes if tools and not may_call else (),
            begun=request.messages[-1]["content"] if begun and begun.text else "",
            thinking_budget=budget if is_budgeted else None,
            end_of_thought=self._tokeniser.tokenize(end_of_thought, continues=True) if is_budgeted else [],
            segments=segments,
        )

    def _tokens(self, text: str, files: list[str], is_run: bool) -> tuple[list[int], tuple[Segment, ...]]:
        first, *rest = PLACEHOLDER.split(text) if files else [text]
        tokens, segments = self._tokeniser.tokenize(first), []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            if not self._pictures:
                raise UnsupportedContent(
                    "this local model reads text only: it has no projector file. Use a vision model, name "
                    "its file with projector=, or send images to another backend"
                )
            stop_if_cancelled()
            if is_run:
                self.check_length(len(tokens))
            segments.append(Segment(len(tokens), self._pictures.get(files[int(number)])))
            tokens += segments[-1].picture.tokens
            tokens += self._tokeniser.tokenize(following, bos=False)
        return tokens, tuple(segments)

    def anchors(self, request: Request, prompt: Prompt) -> tuple[int, ...]:
        """The end of the system prompt and tools, wherever the template puts them, and of a user's turn."""
        if request.raw_prompt is not None:
            return ()
        system = takewhile(lambda message: message["role"] == "system", request.messages)
        other = self.build(replace(request, messages=[*system, {"role": "user", "content": "~"}]))
        pairs = zip(other.tokens, prompt.tokens, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return (shared, len(prompt.tokens)) if request.messages[-1]["role"] == "user" else (shared,)

    def _overflow(self, count: int, qualifier: str = "") -> ContextOverflow:
        return ContextOverflow(
            f"the prompt has {qualifier}{count} tokens, and the context holds {self._context_length} "
            "with the reply: shorten it or raise context_length",
            count,
            self._context_length,
        )


def _check_countable(characters: int) -> None:
    if characters > _MOST_COUNTED:
        raise ValueError(f"the text has {characters:,} characters, and at most {_MOST_COUNTED:,} are counted")
