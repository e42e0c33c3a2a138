from array import array

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from apollia_core.engine.cache.prefix_tree import PrefixTree


class Cells:
    """llama.cpp's bookkeeping, with each cell remembering the tokens that led to it."""

    capacity, sequences = 24, 6

    def __init__(self):
        self.held = {id: {} for id in range(self.sequences)}

    def share(self, source, target, start, end):
        for position in range(start, end):
            assert position not in self.held[target]
            self.held[target][position] = self.held[source][position]

    def remove(self, sequence, start=-1, end=-1):
        self.held[sequence] = {p: c for p, c in self.held[sequence].items() if p < start or 0 <= end <= p}

    def count(self):
        return len({id(cell) for cells in self.held.values() for cell in cells.values()})


class TreeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cells = Cells()
        self.tree = PrefixTree(self.cells, sharing=True)
        self.running = []

    @precondition(lambda self: len(self.running) < 3)
    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=12))
    def start(self, tokens):
        tokens = array("i", tokens)
        self.running.append((self.tree.acquire(tokens), tokens))

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 5), count=st.integers(1, 6), then=st.sampled_from(["publish", "rewind", None]))
    def evaluate(self, index, count, then):
        sequence, tokens = self.running[index % len(self.running)]
        start = sequence.length
        count = min(count, len(tokens) - start)
        could_fit = self.tree.available(array("i")) >= count
        assert self.tree.make_room(count) == could_fit
        if could_fit:
            for position in range(start, start + count):
                self.cells.held[sequence.id][position] = tokens[: position + 1]
            self.tree.grow(sequence, count)
            if then == "publish":
                self.tree.publish(sequence, tokens)
                assert self.tree.match(tokens) >= sequence.length
            elif then == "rewind":
                self.tree.rewind(sequence, start + count // 2)

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 5), keep=st.booleans())
    def finish(self, index, keep):
        sequence, tokens = self.running.pop(index % len(self.running))
        self.tree.retire(sequence, tokens) if keep else self.tree.release(sequence)

    @invariant()
    def each_sequence_sees_its_own_tokens_and_the_count_is_exact(self):
        assert self.tree.used == self.cells.count() <= self.cells.capacity
        for sequence, tokens in self.running:
            assert self.cells.held[sequence.id] == {p: tokens[: p + 1] for p in range(sequence.length)}


TestTree = TreeMachine.TestCase
TestTree.settings = settings(max_examples=150, stateful_step_count=60)


def test_the_least_recently_used_prefix_goes_first():
    cells = Cells()
    tree = PrefixTree(cells, sharing=True)
    first, second, third = (array("i", [token] * 8) for token in range(3))
    for tokens in (first, second, third):
        sequence = tree.acquire(tokens)
        cells.held[sequence.id] = {position: tokens[: position + 1] for position in range(8)}
        tree.grow(sequence, 8)
        tree.retire(sequence, tokens)
    tree.retire(tree.acquire(first), first)
    assert tree.make_room(1)
    assert [tree.match(tokens) for tokens in (first, second, third)] == [8, 0, 8]
