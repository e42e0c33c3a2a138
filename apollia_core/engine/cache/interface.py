"""All that the scheduler knows of the KV cache, and what its two kinds share: who holds which cells.

A sequence is one of llama.cpp's sequence ids. It holds the cells of a path of nodes from the root, and
then a tail of its own. Every holder of a node holds the same physical cells, so `used` is exact.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from apollia_core.engine.cache.disk import DiskCache
from apollia_core.libllama.context import Context


@dataclass(eq=False, slots=True)
class Node:
    tokens: array[int]
    parent: Node | None
    children: dict[int, Node] = field(default_factory=dict)
    holders: set[Sequence] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tip: Node
    published: int = 0  # tokens on the path to `tip`
    length: int = 0  # tokens in the cache
    stops: list[int] = field(default_factory=list)  # lengths still ahead at which a pass must end, in order

    def path(self) -> Iterator[Node]:
        node = self.tip
        while node.parent is not None:
            yield node
            node = node.parent


class KvCache(ABC):
    """Active sequences belong to running jobs. Idle ones are kept until their cells or ids are needed.

    With `sharing` off, no sequence is ever copied or kept. Where a method takes a sequence and `tokens`,
    those start with all that it holds.
    """

    wants_anchors = False  # whether `plan` reads them

    def __init__(self, context: Context, *, sharing: bool, disk: DiskCache | None = None) -> None:
        self.sharing = sharing
        self.used = self.restored = self.checkpoints = 0
        self._disk = disk
        self._context = context
        self._root = Node(array("i"), None)
        self._active: set[Sequence] = set()
        self._idle: OrderedDict[Sequence, None] = OrderedDict()  # least recently used first

    @abstractmethod
    def match(self, tokens: array[int]) -> int:
        """How many of the first tokens can be reused."""

    @abstractmethod
    def acquire(self, tokens: array[int]) -> Sequence:
        """A new sequence that holds as many of the first tokens as can be reused."""

    @abstractmethod
    def promise(self, sequence: Sequence, length: int) -> int:
        """Ask a sequence that is reading its prompt to offer this many tokens. Returns how many it will."""

    @abstractmethod
    def publish(self, sequence: Sequence, tokens: array[int]) -> None:
        """Offer to others what a pass has added to a prompt."""

    @abstractmethod
    def retire(self, sequence: Sequence, tokens: array[int]) -> None:
        """Keep a sequence that is no longer in use for as long as there is room."""

    @abstractmethod
    def _worth_storing(self, sequence: Sequence, tokens: array[int]) -> Iterable[Sequence]:
        """The sequences along a finished request that another process could start from."""

    @abstractmethod
    def _reused_cells(self, tokens: array[int]) -> dict[Node, int]: ...

    @abstractmethod
    def _next_to_evict(self) -> Sequence | None: ...

    def plan(self, sequence: Sequence, prompt_length: int, anchors: Iterable[int]) -> None:  # noqa: B027
        """Hear where later requests are likely to leave a new sequence's prompt."""

    def trail(self, sequence: Sequence, tokens: array[int]) -> None:  # noqa: B027
        """Hear that a pass has added to a reply."""

    def back_up(self, sequence: Sequence) -> None:  # noqa: B027
        """Get ready for a `rewind` after the next pass."""

    def restore(self, tokens: array[int], *, may_wait: bool) -> bool:
        """Load the start of `tokens` from disk, if it has more of them than memory.

        False while the file is being read on another thread: ask again. `may_wait` allows a short wait.
        """
        cached, nothing = self.match(tokens), array("i")
        if not (self._disk and (found := self._disk.find(tokens, cached, self.available(nothing)))):
            return True
        path, stored, length = found
        try:
            state = self._disk.read(path, stored, seconds=0.01 if may_wait else 0)
        except TimeoutError:
            return False
        if state is not None:
            sequence = self.acquire(nothing)
            if self.make_room(len(stored)) and self._context.load_state(sequence.id, state):
                self.grow(sequence, len(stored))
                self.rewind(sequence, length)
                self.retire(sequence, stored)
                self.restored += length - cached
            else:
                self.release(sequence)
        return True

    def store(self, sequence: Sequence, tokens: array[int]) -> None:
        """Keep a finished request for other processes."""
        if self._disk:
            for part in self._worth_storing(sequence, tokens):
                self._disk.save(tokens[: part.length], part.id)

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def available(self, tokens: array[int]) -> int:
        """The cells that eviction could offer while the reusable start of `tokens` stays."""
        pinned = self._reused_cells(tokens)
        pinned.update((node, len(node.tokens)) for sequence in self._active for node in sequence.path())
        tails = sum(sequence.length - sequence.published for sequence in self._active)
        return self._context.capacity - sum(pinned.values()) - tails

    def make_room(self, cells: int) -> bool:
        """Evict idle sequences until `cells` are free. False if that cannot be."""
        while self._context.capacity - self.used < cells:
            if not (sequence := self._next_to_evict()):
                return False
            self.release(sequence)
        return True

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.length += count
        self.used += count

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Drop the end of the sequence's own tail, so that it holds at most `length` tokens."""
        if length < sequence.length:
            self._context.remove(sequence.id, length)
            self.grow(sequence, length - sequence.length)

    def release(self, sequence: Sequence) -> None:
        self._context.remove(sequence.id)
        self.used -= sequence.length - sequence.published
        for node in sequence.path():
            node.holders.remove(sequence)
            if not node.holders and node.parent is not None:
                node.parent.children.pop(node.tokens[0], None)
                self.used -= len(node.tokens)
        self._active.discard(sequence)
        self._idle.pop(sequence, None)

    def clear(self) -> None:
        for sequence in [*self._idle, *self._active]:
            self.release(sequence)
