"""Prefix reuse for models whose state cannot be cut: recurrent, hybrid and sliding-window ones.

A checkpoint is an idle copy of a whole sequence, and serves only a request that starts with all of it.
Taking one copies nothing: llama.cpp shares the cells, and a recurrent state until it next changes.
So the price is one more pass for the prompt, and a sequence id, of which there may be few.

Ids are taken back by GreedyDual: a checkpoint's priority is the tokens that it saves, plus the priority
of the last one dropped before it was used. So a costly one outlives a cheap one, but not for ever.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from apollia_core.engine.cache.disk import DiskCache
from apollia_core.engine.cache.interface import KvCache, Node, Sequence
from apollia_core.engine.matching import common_length
from apollia_core.libllama.context import Context

# A template may write the last tokens of a prompt or a reply differently once they are history.
UNSETTLED_TOKENS = 16
WORTH_A_STOP = 16  # tokens since the last checkpoint
WORTH_A_BRANCH = 64  # tokens that a request evaluates although an earlier one did
REPLY_INTERVAL = 32


class Place(IntEnum):
    """Where a checkpoint is, from the shortest-lived."""

    REPLY = 0
    STEP = 1  # the end of a prompt
    TURN = 2  # the same, after a user's message: the next one may make the template drop all reasoning since
    BRANCH = 3  # where conversations part, as after the system prompt


@dataclass(eq=False, slots=True)
class Checkpoint:
    tokens: array[int]
    place: Place
    priority: int = 0


@dataclass(eq=False, slots=True)
class Plan:
    tokens: array[int]  # what a running sequence began by reading
    places: dict[int, Place] = field(default_factory=dict)  # of its stops
    trail: list[Sequence] = field(default_factory=list)  # the last two checkpoints in its reply


class Checkpoints(KvCache):
    """Between calls one id is free, and active sequences have the lowest, without a gap.

    llama.cpp batches the sequences of a Mamba model only while their ids are consecutive.
    """

    def __init__(self, context: Context, *, sharing: bool, disk: DiskCache | None = None) -> None:
        super().__init__(context, sharing=sharing, disk=disk)
        self._checkpoints: dict[Sequence, Checkpoint] = {}
        self._plans: dict[Sequence, Plan] = {}
        self._owners: list[Sequence | None] = [None] * context.sequences  # by id
        self._backup: tuple[int, int] | None = None  # id, length
        self._last_dropped = 0
        self.wants_anchors = sharing

    def match(self, tokens: array[int]) -> int:
        return max((sequence.length for sequence in self._along(tokens)), default=0)

    def acquire(self, tokens: array[int]) -> Sequence:
        along, id = self._along(tokens), len(self._active)
        if occupant := self._owners[id]:
            self._move(occupant, self._free_id())
        sequence = self._copy(along[-1] if along else None, id)
        self._active.add(sequence)
        self._plans[sequence] = Plan(tokens)
        self._refresh(along)
        self._keep_an_id_free()
        return sequence

    def plan(self, sequence: Sequence, prompt_length: int, anchors: Iterable[int]) -> None:
        """Choose where a new sequence stops in its prompt. An anchor at its end marks a turn."""
        if not self.sharing:
            return
        tokens, end = self._plans[sequence].tokens, prompt_length - UNSETTLED_TOKENS
        places = {end: Place.STEP}
        places.update((end, Place.TURN) if at == prompt_length else (at, Place.BRANCH) for at in anchors)
        for known in self._along(tokens):  # One that was read from disk has lost its place.
            checkpoint = self._checkpoints[known]
            checkpoint.place = max(checkpoint.place, places.get(known.length, Place.REPLY))
        for length in sorted(places, key=lambda length: -places[length]):
            self._add_stop(sequence, length, places[length])
        # Where it leaves a reply, it is the same conversation written anew, and no other will follow it.
        others = [known.tokens for known in self._checkpoints.values() if known.place > Place.REPLY]
        others += [plan.tokens for other, plan in self._plans.items() if other is not sequence]
        shared = max((common_length(other, tokens) for other in others), default=0)
        self._add_stop(sequence, min(shared, prompt_length), Place.BRANCH, WORTH_A_BRANCH)

    def promise(self, sequence: Sequence, length: int) -> int:
        self._add_stop(sequence, length, Place.BRANCH)
        return max((stop for stop in sequence.stops if stop <= length), default=0)

    def publish(self, sequence: Sequence, tokens: array[int]) -> None:
        if sequence.stops and sequence.stops[0] == sequence.length:
            self._take(sequence, tokens, self._plans[sequence].places[sequence.stops.pop(0)])
            self._keep_an_id_free()

    def trail(self, sequence: Sequence, tokens: array[int]) -> None:
        """Follow a growing reply, so that some checkpoint is always a little behind its end."""
        if self.sharing and sequence.length - sequence.published >= REPLY_INTERVAL:
            trail = self._plans[sequence].trail
            if len(trail) == 2:
                self._drop(trail.pop(0))
            if taken := self._take(sequence, tokens, Place.REPLY):
                trail.append(taken)
            self._keep_an_id_free()

    def retire(self, sequence: Sequence, tokens: array[int]) -> None:
        if self.sharing and sequence.length:
            if len(trail := self._plans[sequence].trail) == 2:
                older, newer = trail
                self._drop(newer if sequence.length - newer.length < UNSETTLED_TOKENS else older)
            self._take(sequence, tokens, Place.REPLY)
        self.release(sequence)

    def back_up(self, sequence: Sequence) -> None:
        """Let the `rewind` after the next pass return to the present state. One sequence at a time."""
        if self._context.is_recurrent:
            self._backup = self._free_id(), sequence.length
            self._context.share(sequence.id, self._backup[0])

    def rewind(self, sequence: Sequence, length: int) -> None:
        if self._backup and length < sequence.length:
            self._context.remove(sequence.id)
            self._context.share(self._backup[0], sequence.id)
            self.grow(sequence, self._backup[1] - sequence.length)
        self._drop_backup()
        super().rewind(sequence, length)  # A sliding window still has all that the last pass could see.

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._owners[sequence.id] = None
        self.checkpoints -= self._checkpoints.pop(sequence, None) is not None
        if self._plans.pop(sequence, None):
            self._drop_backup()
            if last := self._owners[len(self._active)]:
                self._move(last, sequence.id)

    def _worth_storing(self, sequence: Sequence, tokens: array[int]) -> Iterable[Sequence]:
        return [known for known in self._along(tokens) if self._checkpoints[known].place >= Place.TURN]

    def _reused_cells(self, tokens: array[int]) -> dict[Node, int]:
        return {node: len(node.tokens) for best in self._along(tokens)[-1:] for node in best.path()}

    def _next_to_evict(self) -> Sequence | None:
        # One that a longer sequence passes through would free no cell.
        return next((sequence for sequence in self._idle if len(sequence.tip.holders) == 1), None)

    def _along(self, tokens: array[int]) -> list[Sequence]:
        """The checkpoints that `tokens` starts with, shortest first."""
        found = [
            sequence
            for sequence, checkpoint in self._checkpoints.items()
            if sequence.length <= len(tokens)
            and tokens[sequence.length - 1] == checkpoint.tokens[-1]
            and common_length(checkpoint.tokens, tokens) == sequence.length
        ]
        return sorted(found, key=lambda sequence: sequence.length)

    def _add_stop(self, sequence: Sequence, length: int, place: Place, worth: int = WORTH_A_STOP) -> None:
        plan = self._plans[sequence]
        previous = max([sequence.published, *sequence.stops[: bisect_right(sequence.stops, length)]])
        if sequence.length < length <= len(plan.tokens) and length - previous >= worth:
            insort(sequence.stops, length)
            plan.places[length] = place

    def _take(self, sequence: Sequence, tokens: array[int], place: Place) -> Sequence | None:
        """A checkpoint of the sequence as it is, unless there is one for the same tokens."""
        tokens = tokens[: sequence.length]
        if tail := tokens[sequence.published :]:
            sequence.tip, sequence.published = Node(tail, sequence.tip, holders={sequence}), sequence.length
        along, taken = self._along(tokens), None
        if not along or along[-1].length < sequence.length:
            along.append(taken := self._copy(sequence, self._free_id()))
            self._checkpoints[taken], self._idle[taken] = Checkpoint(tokens, place), None
            self.checkpoints += 1
        self._refresh(along)
        return taken

    def _refresh(self, along: list[Sequence]) -> None:
        """Rank the checkpoints of a conversation that is in use. Those that it has outgrown go first."""
        branch = prompt = 0
        for index, sequence in enumerate(along):
            checkpoint = self._checkpoints[sequence]
            place = checkpoint.place
            later = (self._checkpoints[other].place for other in along[index + 1 :])
            if place < Place.BRANCH and any(other >= max(place, Place.STEP) for other in later):
                checkpoint.priority = 0
                continue
            saved = sequence.length - (prompt if place is Place.REPLY else branch)
            checkpoint.priority = self._last_dropped + saved
            self._idle.move_to_end(sequence)
            branch = sequence.length if place is Place.BRANCH else branch
            prompt = sequence.length if place > Place.REPLY else prompt

    def _keep_an_id_free(self) -> None:
        if all(self._owners):
            cheapest = min(self._idle, key=lambda sequence: self._checkpoints[sequence].priority)
            self._last_dropped = max(self._last_dropped, self._checkpoints[cheapest].priority)
            self.release(cheapest)

    def _copy(self, source: Sequence | None, id: int) -> Sequence:
        copy = self._owners[id] = Sequence(id, self._root)
        if source:
            self._context.share(source.id, id)
            copy.tip, copy.published, copy.length = source.tip, source.length, source.length
        for node in copy.path():
            node.holders.add(copy)
        return copy

    def _free_id(self) -> int:
        """The highest, away from those that running sequences will need."""
        return max(id for id, owner in enumerate(self._owners) if not owner)

    def _move(self, sequence: Sequence, id: int) -> None:
        self._context.share(sequence.id, id)
        self._context.remove(sequence.id)
        self._owners[sequence.id], self._owners[id], sequence.id = None, sequence, id

    def _drop(self, sequence: Sequence) -> None:
        if sequence in self._checkpoints:
            self.release(sequence)

    def _drop_backup(self) -> None:
        if self._backup:
            self._context.remove(self._backup[0])
            self._backup = None
