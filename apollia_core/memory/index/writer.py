"""The order of a write's steps, and the upkeep between them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from apollia_core.memory.index.arguments import Floats, Keys
from apollia_core.memory.index.calibration import Calibration
from apollia_core.memory.index.graph import MOST_LANDMARKS, Graph
from apollia_core.memory.index.linker import Linker

MAX_SLOTS = 2**31 - 1
SLOTS_PER_THREAD = 32  # Fewer are not worth handing to another thread.
CENTRE_SAMPLE = 1024
CENTRE_DRIFT = 0.02  # Codes are redone when the mean's squared offset is this share of the variance.
MANY_COPIES = 10


class Writer:
    """Changes one graph, a chunk at a time. The caller lets in one thread at a time."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._table = graph.table
        self._linker = Linker(graph)
        self._calibration = Calibration(graph)
        self._until_centre_check = self._until_copy_check = 0
        self._follow_copies(0)

    def add(self, keys: Keys, vectors: Floats, threads: int) -> None:
        self.settle()
        new = int(np.count_nonzero(self._table.slots_of(keys) == 0))
        final_count = self._table.count + new
        last = len(keys) - self._calibration.queries_wanted(new)
        self._insert(keys[:last], vectors[:last], final_count, threads)
        self._calibration.observe(vectors[last:])
        self._insert(keys[last:], vectors[last:], final_count, threads)
        self._follow_copies(len(keys))

    def remove(self, keys: Keys, threads: int) -> None:
        self.settle()
        done = 0
        while done < len(keys):
            size = self._chunk_size()
            self._table.withdraw(keys[done : done + size])
            self._sweep(threads)
            done += size
        self._follow_copies(len(keys))

    def settle(self) -> None:
        """Check a mapped index in full, and finish a write that was interrupted."""
        self._table.verify()
        self._sweep(1)

    def _insert(self, keys: Keys, vectors: Floats, final_count: int, threads: int) -> None:
        table, done = self._table, 0
        while done < len(keys):
            size = min(self._chunk_size(), len(keys) - done)
            self._reserve(table.count + size, final_count)
            try:
                table.stage(keys[done : done + size], vectors[done : done + size])
                self._share(self._linker.link, threads)
                table.publish()
            finally:
                self._sweep(threads)
            done += size
            self._follow_centre(size)

    def _chunk_size(self) -> int:
        """A chunk is hidden from searches and takes room of its own, so it is a small share of the whole."""
        return min(max(self._table.count // 16, 32), 2048)

    def _reserve(self, count: int, final_count: int) -> None:
        capacity = self._table.capacity
        if count >= capacity:
            needed = max(count, final_count) + 1
            if needed > MAX_SLOTS:
                raise ValueError(f"an index holds fewer than {MAX_SLOTS:,} vectors")
            self.graph.grow(min(max(needed, capacity + capacity // 8), MAX_SLOTS))

    def _sweep(self, threads: int) -> None:
        if len(self._table.hidden):
            self._linker.move_entry()
            self._share(self._linker.unlink, threads)
            self._table.wipe()

    def _share(self, work: Callable[[NDArray[np.uint32]], None], threads: int) -> None:
        slots = self._table.hidden
        threads = min(threads, len(slots) // SLOTS_PER_THREAD)
        if threads <= 1:
            work(slots)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, np.array_split(slots, len(slots) // SLOTS_PER_THREAD)))

    def _follow_centre(self, added: int) -> None:
        """Keep the codes' centre near the data's mean, at a constant cost for each vector added."""
        table = self._table
        self._until_centre_check -= added
        if self._until_centre_check > 0 or table.count < 256:
            return
        self._until_centre_check = table.count // 4
        slots = table.visible_slots()
        picked = np.random.default_rng(0).integers(len(slots), size=CENTRE_SAMPLE)
        sample = table.vectors_at(slots[picked]).astype(np.float64)
        mean = sample.mean(axis=0)
        offset = mean - table.codec.centre[: len(mean)]
        if np.square(offset).sum() > CENTRE_DRIFT * sample.var(axis=0).sum():
            table.recentre(mean.astype(np.float32))

    def _follow_copies(self, changed: int) -> None:
        """Make landmarks of the most copied vectors, at a constant cost for each change.

        A chain of copies has no more links into it than one vector has, yet a search that misses it
        loses all its results.
        """
        self._until_copy_check -= changed
        if self._until_copy_check > 0:
            return
        self._until_copy_check = max(self._table.count // 128, MANY_COPIES)
        slots = self._table.visible_slots()
        checksums = self._table.checksums_at(slots)
        distinct, copies = np.unique(checksums, return_counts=True)
        many = np.flatnonzero(copies >= MANY_COPIES)
        most_copied = distinct[many[np.argsort(-copies[many])][:MOST_LANDMARKS]]
        self.graph.set_landmarks(slots[[np.argmax(checksums == checksum) for checksum in most_copied]])
