"""Keeps a task's messages inside the model's context by summarising the older ones.

A summary is asked for with the task's own tools and messages, followed by one instruction, so that request
is nearly all cached. Afterwards the system prompt, the tools and the task still open the prompt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from apollia_core.backends.images import text_of
from apollia_core.errors import BackendError, ContextOverflow
from apollia_core.harness.loop.conversation import Checked, Conversation
from apollia_core.llm.estimates import message_tokens, tool_tokens
from apollia_core.llm.messages import Normalised, normalise
from apollia_core.types import LlmResponse, Message, ToolSpec

Summarise: TypeAlias = Callable[[Normalised, int], Awaitable[LlmResponse]]

OPERATING_SHARE = 0.75  # of the context; the rest is room for the next reply
_INSTRUCTION = (
    "Pause the task and summarise the conversation so far, in at most {words} words. The summary will "
    "replace it, so keep the main request, the key concepts, the technical details (names, numbers, paths, "
    "results), the decisions made and what remains to do. Write only the summary."
)
_RECAP: Message = {"role": "user", "content": "Summarise our conversation so far."}
_RESUME: Message = {"role": "user", "content": "Continue the task."}
_HEADING = "Summary of the conversation so far:\n"


class Window:
    """The messages of one task. Adding one and weighing them all take constant time."""

    def __init__(
        self, conversation: Conversation, system: Callable[[str], str], user: object, limit: int | None
    ) -> None:
        """`system` makes the system prompt from the one that was there. With no `user`, the task goes on."""
        asked = [] if user is None else normalise([{"role": "user", "content": user}])
        self.limit = limit
        self._conversation = conversation
        self._tool_weight = 0
        self._scale = 1.0
        # This comparison is of addresses only, unless the caller has changed the list.
        if conversation.messages != self.messages:
            self._replace(normalise(conversation.messages))
        start = _after_system(self.messages)
        earlier = self.messages[0]["content"] if start else ""
        if (prompt := system(earlier)) != earlier:
            opening = normalise([{"role": "system", "content": prompt}])
            self._replace(Normalised([*opening, *self.messages[start:]]))
        if not conversation.transcript:
            conversation.transcript += self.messages
        for message in asked:
            conversation.pending = []
            self.add(message)
        self._is_new = bool(asked)
        tasks = asked[-1:] or (message for message in reversed(self.messages) if message["role"] == "user")
        self._task = next(iter(tasks), _RECAP)

    @property
    def messages(self) -> Normalised:
        return self._conversation.checked.messages

    @property
    def _weight(self) -> int:
        return self._conversation.checked.weight

    @property
    def tokens(self) -> int:
        """An estimate, corrected by what the backend last counted."""
        return round((self._weight + self._tool_weight) * self._scale)

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._conversation.messages.append(message)
        self._conversation.transcript.append(message)
        self._conversation.checked.weight += message_tokens(message)

    def take_back(self, count: int) -> None:
        """Remove the last messages, for others to take their place."""
        del self._conversation.transcript[-count:]
        self._replace(Normalised(self.messages[:-count]))

    def drop_result_images(self) -> bool:
        """Name the images of tools' results as not shown, and say whether there were any."""

        def named(message: Message) -> Message:
            if message["role"] != "tool" or isinstance(message["content"], str):
                return message
            return message | {"content": text_of(message["content"])}

        if (messages := Normalised(map(named, self.messages))) == self.messages:
            return False
        self._replace(messages)
        return True

    def offer(self, tools: Sequence[ToolSpec]) -> None:
        self._tool_weight = tool_tokens(tools)

    def calibrate(self, prompt_tokens: int) -> None:
        """Take the true size of the present prompt. Only upwards: some servers leave cached tokens out."""
        self._scale = max(1.0, prompt_tokens / (self._weight + self._tool_weight))

    def withdraw_unanswered_task(self) -> None:
        """After a failure at the first step, leave the conversation ready for another try."""
        for messages in (self._conversation.messages, self._conversation.transcript):
            if self._is_new and messages and messages[-1] is self._task:
                messages.pop()

    async def compact(self, summarise: Summarise, *, urgent: bool) -> tuple[int, str] | None:
        """Replace older turns with a summary. Returns their number and the summary, or None if none can go.

        On any failure the messages stay as they were. When `urgent`, only the last turn is spared.
        """
        self._replace(self.messages)  # Weighed again: the caller may have shortened a message in place.
        if not urgent and self.tokens <= (self.limit or 0):
            return None
        limit = self.limit or self.tokens
        room = min(max(limit // 8, 64), 2048)
        start = _after_system(self.messages)
        cuts = self._cuts(start, limit, keep=0 if urgent else limit // 4, worth=0 if urgent else 2 * room)
        instruction = {"role": "user", "content": _INSTRUCTION.format(words=room // 2)}
        while cuts:
            cut = cuts[-1]
            try:
                response = await summarise(Normalised([*self.messages[:cut], instruction]), room)
                break
            except ContextOverflow:
                del cuts[len(cuts) // 2 :]
        else:
            return None
        if not (summary := response.content.strip()) or response.stop_reason == "refusal":
            raise BackendError("the model wrote no summary")
        if response.stop_reason == "max_tokens":
            summary += " [summary cut short]"

        older, recent = self.messages[start:cut], self.messages[cut:]
        # Roles keep alternating, which some chat templates require.
        bridge = [
            self._task if any(message is self._task for message in older) else _RECAP,
            {"role": "assistant", "content": _HEADING + summary},
            *([_RESUME] if recent[0]["role"] == "assistant" else []),
        ]
        if sum(map(message_tokens, bridge)) >= sum(map(message_tokens, older)):
            return None
        self._replace(Normalised([*self.messages[:start], *bridge, *recent]))
        return len(older), summary

    def _cuts(self, start: int, limit: int, keep: int, worth: int) -> list[int]:
        """Where the older part may end: between turns, and early enough for its summary request to fit."""
        cuts: list[int] = []
        total = self.tokens
        before = (self._tool_weight + sum(map(message_tokens, self.messages[:start]))) * self._scale
        removable = 0.0
        for index in range(start, len(self.messages)):
            message = self.messages[index]
            if message["role"] != "tool" and removable > worth:
                if cuts and (before > limit or total - before < keep):
                    break
                cuts.append(index)
            tokens = message_tokens(message) * self._scale
            before += tokens
            if message is not self._task:
                removable += tokens
        return cuts

    def _replace(self, messages: Normalised) -> None:
        self._conversation.messages[:] = messages
        self._conversation.checked = Checked(messages, sum(map(message_tokens, messages)))


def _after_system(messages: Sequence[Message]) -> int:
    return int(bool(messages) and messages[0]["role"] == "system")
