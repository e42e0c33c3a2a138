"""Prefix reuse for plain transformers, whose cache can be shared and cut at any token."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from apollia_core.engine.cache.disk import DiskCache
from apollia_core.engine.cache.interface import KvCache, Node, Sequence
from apollia_core.engine.matching import common_length
from apollia_core.libllama.context import Context


class PrefixTree(KvCache):
    """Equal starts are stored once. A finished request's sequence stays as an idle holder of its path."""

    def __init__(self, context: Context, *, sharing: bool, disk: DiskCache | None = None) -> None:
        super().__init__(context, sharing=sharing, disk=disk)
        self._free_ids = list(reversed(range(context.sequences)))

    def match(self, tokens: array[int]) -> int:
        return sum(length for _, length in self._walk(self._root, tokens, 0))

    def acquire(self, tokens: array[int]) -> Sequence:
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

    def promise(self, sequence: Sequence, length: int) -> int:
        return length

    def publish(self, sequence: Sequence, tokens: array[int]) -> None:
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
        self.publish(sequence, tokens)
        if sequence.published:
            self._active.remove(sequence)
            self._idle[sequence] = None
        else:
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._free_ids.append(sequence.id)

    def _worth_storing(self, sequence: Sequence, tokens: array[int]) -> Iterable[Sequence]:
        return [sequence]

    def _reused_cells(self, tokens: array[int]) -> dict[Node, int]:
        return dict(self._walk(self._root, tokens, 0))

    def _next_to_evict(self) -> Sequence | None:
        return next(iter(self._idle), None)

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
