import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from apollia_core.memory.index import VectorIndex
from tests.memory.index.oracle import distances, embeddings, index_of, recall

KEYS = st.integers(0, 400) | st.sampled_from([2**32, 2**63, 2**64 - 1])
SEEDS = st.integers(0, 30)  # Few, so that vectors repeat.


def test_any_history_agrees_with_brute_force(tmp_path):
    class Machine(RuleBasedStateMachine):
        @initialize(dim=st.sampled_from([2, 40, 130]), metric=st.sampled_from(["cosine", "ip", "l2"]))
        def create(self, dim, metric):
            self.index, self.stored = VectorIndex(dim, metric), {}

        @rule(keys=st.lists(KEYS, max_size=20), seed=SEEDS)
        def add(self, keys, seed):
            vectors = embeddings(len(keys), self.index.dim, seed)
            self.index.add(keys, vectors)
            self.stored.update(zip(keys, vectors, strict=True))

        @rule(start=st.integers(0, 400), count=st.sampled_from([150, 2200]), seed=SEEDS)
        def add_many(self, start, count, seed):
            self.add(range(start, start + count), seed)

        @rule(keys=st.lists(KEYS, max_size=20) | st.builds(range, st.integers(0, 2600)))
        def remove(self, keys):
            present = set(keys) & self.stored.keys()
            assert self.index.remove(keys) == len(present)
            for key in present:
                del self.stored[key]

        @rule(mmap=st.booleans())
        def reopen(self, mmap):
            self.index.save(tmp_path / "index")
            self.index = VectorIndex.load(tmp_path / "index", mmap=mmap)

        @rule(seed=SEEDS, k=st.integers(1, 30), allow=st.none() | st.lists(KEYS), narrow=st.booleans())
        def search(self, seed, k, allow, narrow):
            query = embeddings(1, self.index.dim, seed)
            matches = sorted(self.stored.keys() if allow is None else self.stored.keys() & allow)
            keys, found = self.index.search(query[0], k, ef=16 if narrow else 1000, allow=allow)
            assert len(set(keys)) == len(keys) == min(k, len(matches))
            if matches:
                true = distances(query, [self.stored[key] for key in matches], self.index.metric)[0]
                tolerance = 5e-4 * max(np.abs(true).max(), 1)
                assert np.allclose(found, [true[matches.index(key)] for key in keys.tolist()], atol=tolerance)
                if not narrow or len(matches) <= 2048:
                    assert np.allclose(found, np.sort(true)[:k], atol=tolerance)

        @invariant()
        def holds_the_same_keys(self):
            assert len(self.index) == len(self.stored)
            assert sorted(self.index.keys().tolist()) == sorted(self.stored)

    Machine.TestCase.settings = settings(max_examples=25, stateful_step_count=15)
    Machine.TestCase().runTest()


def test_churn_costs_neither_recall_nor_room():
    random, count = np.random.default_rng(0), 3000
    keys, vectors, queries = np.arange(count), embeddings(count, 64), embeddings(300, 64, seed=99)
    index = index_of(vectors)
    for turn in range(1, 21):
        rows = random.choice(count, count // 2, replace=False)
        if turn % 2:
            index.remove(keys[rows], threads=2)
            keys[rows] += count
        vectors[rows] = embeddings(len(rows), 64, seed=turn)
        index.add(keys[rows], vectors[rows], threads=2)
    fresh = index_of(vectors)
    assert recall(index, queries, vectors, keys, ef=20) >= recall(fresh, queries, vectors, ef=20) - 0.01
    assert index.nbytes <= 1.2 * fresh.nbytes


def test_removing_a_neighbourhood_one_key_at_a_time():
    vectors, query = embeddings(6000), embeddings(1, seed=1)
    index, order = index_of(vectors), np.argsort(distances(query, vectors)[0])
    for key in order[:1500]:
        assert index.remove(key) == 1
    queries = query + 0.5 * embeddings(50, seed=2)
    assert recall(index, queries, vectors[order[1500:]], order[1500:]) >= 0.95


def test_removing_most_vectors_gives_the_memory_back():
    index = index_of(embeddings(2000))
    before = index.nbytes
    index.remove(range(100, 2000))
    assert index.nbytes < before / 10
    assert sorted(index.keys()) == list(range(100))


def test_a_removed_vector_leaves_no_trace_in_the_file(tmp_path):
    vectors, key = embeddings(100), 0x1122334455667788
    index = index_of(vectors, "l2")
    index.add(key, np.full(96, 7.0))
    traces = key.to_bytes(8, "little"), np.full(96, 32736, np.int16).tobytes()
    for present in (True, False):
        index.save(tmp_path / "index")
        assert [trace in (tmp_path / "index").read_bytes() for trace in traces] == [present, present]
        index.remove(key)


def test_searches_beside_writes_see_every_key_once():
    vectors = embeddings(4000)
    index, finished = index_of(vectors), threading.Event()

    def search():
        hits = []
        while not finished.is_set():
            key = len(hits) % 1000
            keys, _ = index.search(vectors[key], 10)
            assert len(set(keys)) == 10
            assert index.search(vectors[key], 10, allow=[key])[0].tolist() == [key]
            hits.append(keys[0] == key)
        return hits

    with ThreadPoolExecutor(2) as pool:
        searches = [pool.submit(search) for _ in range(2)]
        try:
            index.add(range(1000), vectors[:1000], threads=2)
            index.add(range(4000, 6000), 3 + embeddings(2000, seed=1), threads=2)
            index.remove(range(3000, 5000), threads=2)
            index.remove(range(1000, 6000), threads=2)
        finally:
            finished.set()
    for future in searches:
        assert np.mean(future.result()) >= 0.99


def test_the_length_never_dips_while_the_index_grows():
    vectors = embeddings(6000, 8)
    index, lengths = index_of(vectors[:2000]), []
    batches = np.split(np.arange(2000, 6000), 8)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [index.add(keys, vectors[keys]) for keys in batches])
        while not writing.done():
            lengths.append(len(index))
    assert lengths == sorted(lengths)
    assert len(index) == 6000


def test_an_interrupted_add_leaves_a_sound_index(tmp_path, monkeypatch):
    vectors = embeddings(4000)
    index = index_of(vectors[:3500])

    def interrupt(pool, *error):
        patch.undo()
        pool.shutdown()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ThreadPoolExecutor, "__exit__", interrupt)
        index.add(range(3500, 4000), vectors[3500:], threads=2)
    index.save(tmp_path / "index")
    assert recall(VectorIndex.load(tmp_path / "index"), vectors[3500:3600], vectors[:3500]) >= 0.95
