"""Which tokens the KV cache holds, and for whom.

A sequence is one of llama.cpp's sequence ids. It holds the cells of a path from the root, and then a
tail of its own. Every holder of a node holds the same physical cells, so `used` is exact. A finished
request's sequence stays as an idle holder, until its cells or its id are needed.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from apollia_core.engine.matching import common_length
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

    def path(self) -> Iterator[Node]:
        node = self.tip
        while node.parent is not None:
            yield node
            node = node.parent


class PrefixTree:
    """With `sharing` off nothing is published, so no sequence is ever copied or kept."""

    def __init__(self, context: Context, *, sharing: bool) -> None:
        self.sharing = sharing
        self.used = 0
        self._context = context
        self._root = Node(array("i"), None)
        self._free_ids = list(reversed(range(context.sequences)))
        self._active: set[Sequence] = set()
        self._idle: dict[Sequence, None] = {}  # least recently used first

    def match(self, tokens: array[int]) -> int:
        """How many of the first tokens are cached."""
        return sum(length for _, length in self._walk(self._root, tokens, 0))

    def available(self, tokens: array[int]) -> int:
        """The cells that eviction could offer while the cached start of `tokens` stays."""
        pinned = dict(self._walk(self._root, tokens, 0))
        pinned.update((node, len(node.tokens)) for sequence in self._active for node in sequence.path())
        tails = sum(sequence.length - sequence.published for sequence in self._active)
        return self._context.capacity - sum(pinned.values()) - tails

    def acquire(self, tokens: array[int]) -> Sequence:
        """A new sequence that holds as many of the first tokens as are cached."""
        if not self._free_ids:
            # Ids run out before cells do: of the older half, give up the one that loses least.
            older = islice(self._idle, len(self._idle) // 2 + 1)
            self.release(
                min(older, key=lambda s: sum(len(n.tokens) for n in s.path() if len(n.holders) == 1))
            )
        sequence = Sequence(self._free_ids.pop(), self._root)
        self._active.add(sequence)
        self._follow(sequence, tokens)
        # An idle sequence that this one covers whole has nothing more to keep.
        for holder in {holder for node in sequence.path() for holder in node.holders if holder.tip is node}:
            if holder in self._idle:
                self.release(holder)
        return sequence

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.length += count
        self.used += count

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Drop the end of the sequence's own tail."""
        if length < sequence.length:
            self._context.remove(sequence.id, length)
            self.grow(sequence, length - sequence.length)

    def publish(self, sequence: Sequence, tokens: array[int]) -> None:
        """Offer the sequence's tail to others. `tokens` starts with all that it holds."""
        if not self.sharing:
            return
        tokens = tokens[: sequence.length]
        self._follow(sequence, tokens)
        if tail := tokens[sequence.published :]:
            tip = sequence.tip
            if tip.holders == {sequence}:
                tip.tokens += tail
            else:
                tip.children[tail[0]] = sequence.tip = Node(tail, tip, holders={sequence})
            sequence.published = sequence.length

    def retire(self, sequence: Sequence, tokens: array[int]) -> None:
        """Keep a sequence that is no longer in use for as long as there is room."""
        self.publish(sequence, tokens)
        if sequence.published:
            self._active.remove(sequence)
            self._idle[sequence] = None
        else:
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._context.remove(sequence.id)
        self.used -= sequence.length - sequence.published
        for node in sequence.path():
            node.holders.remove(sequence)
            if not node.holders and node.parent is not None:
                del node.parent.children[node.tokens[0]]
                self.used -= len(node.tokens)
        self._active.discard(sequence)
        self._idle.pop(sequence, None)
        self._free_ids.append(sequence.id)

    def make_room(self, cells: int) -> bool:
        """Evict idle sequences, oldest first, until `cells` are free. False if that cannot be."""
        while self._context.capacity - self.used < cells:
            if not self._idle:
                return False
            self.release(next(iter(self._idle)))
        return True

    def _walk(self, node: Node, tokens: array[int], start: int) -> Iterator[tuple[Node, int]]:
        """The nodes below `node` that `tokens[start:]` runs through, and how far into each."""
        while start < len(tokens) and (child := node.children.get(tokens[start])):
            length = common_length(child.tokens, tokens, start)
            yield child, length
            if length < len(child.tokens):
                return
            node, start = child, start + length

    def _follow(self, sequence: Sequence, tokens: array[int]) -> None:
        """Extend the sequence's path along `tokens`, trading any cells of its own for the tree's."""
        steps = list(self._walk(sequence.tip, tokens, sequence.published))
        if not steps:
            return
        start, end = sequence.published, sequence.published + sum(length for _, length in steps)
        if sequence.length > start:
            self._context.remove(sequence.id, start, end)
            self.used -= end - start
        self._context.share(next(iter(steps[-1][0].holders)).id, sequence.id, start, end)
        for node, length in steps:
            sequence.tip = node if length == len(node.tokens) else self._split(node, length)
            sequence.tip.holders.add(sequence)
        sequence.published, sequence.length = end, max(end, sequence.length)

    def _split(self, node: Node, length: int) -> Node:
        assert node.parent is not None
        head = Node(node.tokens[:length], node.parent, {node.tokens[length]: node}, set(node.holders))
        node.parent.children[head.tokens[0]] = head
        node.tokens, node.parent = node.tokens[length:], head
        return head
