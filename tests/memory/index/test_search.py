import hnswlib
import numpy as np
import pytest

from apollia_core.memory.index import VectorIndex
from tests.memory.index.oracle import distances, embeddings, index_of, recall

METRICS = ["cosine", "ip", "l2"]
COUNT = 8_000  # Enough that searches walk the graph.


@pytest.fixture(scope="module")
def vectors():
    return embeddings(COUNT)


@pytest.fixture(scope="module")
def queries():
    return embeddings(100, seed=1)


@pytest.fixture(scope="module")
def index(vectors):
    return index_of(vectors, threads=2)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [1, 3, 64, 65, 97, 384, 4096])
def test_a_small_set_gives_the_true_distances_in_order(dim, metric):
    vectors, queries = embeddings(200, dim), embeddings(5, dim, seed=1)
    keys, found = index_of(vectors, metric).search(queries, 10)
    true = distances(queries, vectors, metric)
    tolerance = 2e-4 * np.abs(true).max()
    assert np.abs(found - np.take_along_axis(true, keys.astype(int), 1)).max() < tolerance
    assert np.abs(found - np.sort(true)[:, :10]).max() < tolerance


@pytest.mark.parametrize("metric", METRICS)
def test_the_default_ef_finds_the_neighbours(vectors, queries, metric):
    scaled = vectors * np.random.default_rng(0).uniform(0.5, 2, (COUNT, 1))
    assert recall(index_of(scaled, metric), queries, scaled) >= 0.95


@pytest.mark.parametrize("batch", [50, COUNT])
def test_the_default_ef_rises_for_hard_data_and_is_saved(tmp_path, batch):
    random, index = np.random.default_rng(0), VectorIndex(384)
    hard = random.normal(size=(COUNT + 100, 48)) @ random.normal(size=(48, 384))
    for start in range(0, COUNT, batch):
        index.add(range(start, start + batch), hard[start : start + batch], threads=1)
    index.save(tmp_path / "index")
    assert recall(index, hard[COUNT:], hard[:COUNT], ef=32) < 0.93
    for searched in (index, VectorIndex.load(tmp_path / "index")):
        assert recall(searched, hard[COUNT:], hard[:COUNT]) >= 0.95


def test_ef_buys_recall(index, vectors, queries):
    assert recall(index, queries, vectors, ef=10) < 0.99 <= recall(index, queries, vectors, ef=100)


@pytest.mark.parametrize("k", [1, 40, COUNT])
def test_any_k(index, vectors, queries, k):
    assert recall(index, queries[:40], vectors, k=k) >= 0.95


def test_a_vector_finds_itself(index, vectors):
    keys, found = index.search(vectors[::4], 1)
    assert np.mean(keys[:, 0] == np.arange(0, COUNT, 4)) >= 0.999
    assert np.median(found) < 1e-6


def test_a_batch_equals_its_single_queries(index, queries):
    keys, found = index.search(queries, 5, threads=2)
    singles = [index.search(query, 5) for query in queries]
    assert np.array_equal(keys, [single[0] for single in singles])
    assert np.array_equal(found, [single[1] for single in singles])


@pytest.mark.parametrize("share", [0.002, 0.01, 0.1, 0.9])
def test_filters(index, vectors, queries, share):
    allowed = np.random.default_rng(0).choice(COUNT, int(COUNT * share), replace=False)
    assert recall(index, queries, vectors[allowed], allowed, allow=allowed) >= 0.95


@pytest.mark.parametrize("shut_out", [8, 20, 35, 1000, COUNT // 2])
def test_a_filter_that_shuts_out_the_query_s_neighbourhood(index, vectors, queries, shut_out):
    orders = np.argsort(distances(queries[:20], vectors))
    recalls = [
        recall(index, [query], vectors[far], far, allow=far)
        for query, far in zip(queries, orders[:, shut_out:], strict=False)
    ]
    assert np.mean(recalls) >= 0.95


def test_a_filter_is_not_reused_once_it_or_the_index_has_changed():
    vectors = embeddings(40)
    index, allow = index_of(vectors[:30]), np.array([1, 2, 35], np.uint64)

    def found():
        return index.search(vectors[0], 5, allow=allow)[0].tolist()

    assert set(found()) == {1, 2}
    allow[0] = 3
    assert set(found()) == {2, 3}
    index.add(35, vectors[35])
    assert set(found()) == {2, 3, 35}
    index.add(2, vectors[0])
    assert found()[0] == 2
    index.remove(3)
    assert found() == [2, 35]
    index.remove(range(3, 30))  # So many that the graph is built anew.
    assert found() == [2, 35]


def test_a_filter_counts_each_stored_key_once(index, queries):
    assert sorted(index.search(queries[0], 10, allow=[7, 7, 3, 2**63])[0]) == [3, 7]
    assert index.search(queries, 10, allow=[])[0].shape == (100, 0)


@pytest.mark.parametrize(("metric", "dim"), [("l2", 2), ("l2", 96), ("cosine", 96)])
def test_data_that_drifts_far_from_where_it_began(metric, dim):
    early, late = 0.01 * embeddings(3000, dim), 40 + embeddings(3100, dim, seed=1)
    vectors = np.concatenate([early, late[100:]])
    index = index_of(vectors, metric)
    assert recall(index, late[:100], vectors) >= 0.95
    assert recall(index, 0.01 * embeddings(100, dim, seed=2), vectors) >= 0.95


def test_tight_clusters_that_arrive_one_after_another():
    centres = np.random.default_rng(0).normal(size=(20, 96))
    vectors = np.repeat(centres, 300, axis=0) + 0.05 * embeddings(6000)
    queries = np.tile(centres, (10, 1)) + 0.05 * embeddings(200, seed=1)
    assert recall(index_of(vectors), queries, vectors) >= 0.95


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_a_thousand_duplicates(vectors, queries, jitter):
    copies = vectors[0] + jitter * np.random.default_rng(0).normal(size=(1000, 96))
    mixed = np.concatenate([copies, vectors[1:6000]])
    index = index_of(mixed)
    assert recall(index, queries, mixed) >= 0.95
    for gone in (0, 900):
        index.remove(range(gone))
        keys, _ = index.search(vectors[0], 30)
        assert len(set(keys)) == 30
        assert keys.min() >= gone and keys.max() < 1000


def test_duplicates_are_found_from_far_away(tmp_path):
    """Each query lies between a cluster and some copies. The copies are nearer, but few links lead there."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(120, 96))
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    clusters = np.tile(centres[20:], (40, 1)) + 0.05 * random.normal(size=(4000, 96))
    mixed = np.concatenate([clusters, np.tile(centres[:20], (50, 1))])
    queries = np.tile(centres[:20], (5, 1)) + centres[20:]
    index = index_of(mixed)
    index.save(tmp_path / "index")
    for searched in (index, VectorIndex.load(tmp_path / "index")):
        assert recall(searched, queries, mixed, ef=12) >= 0.95


@pytest.mark.parametrize(("metric", "dim"), [("cosine", 384), ("cosine", 768), ("ip", 200), ("l2", 200)])
@pytest.mark.parametrize("most", ["", "avx2"])
def test_portable_kernels_agree_with_the_fastest(tmp_path, monkeypatch, metric, dim, most):
    monkeypatch.setenv("APOLLIA_VECTOR_KERNELS", most)
    vectors, queries = embeddings(2500, dim), embeddings(60, dim, seed=1)
    fastest = index_of(vectors, metric)
    fastest.save(tmp_path / "index")
    monkeypatch.setenv("APOLLIA_VECTOR_KERNELS", "portable")
    # So narrow a walk misses neighbours, and misses the same ones only if the estimates agree.
    keys, found = fastest.search(queries, 10, ef=10)
    portable_keys, portable_found = VectorIndex.load(tmp_path / "index").search(queries, 10, ef=10)
    same = keys == portable_keys
    assert same.mean() >= 0.98
    assert np.allclose(found[same], portable_found[same], rtol=1e-5, atol=1e-5)
    assert recall(index_of(vectors[:600], metric), queries, vectors[:600]) >= 0.99


@pytest.mark.parametrize("metric", METRICS)
def test_from_hnswlib(vectors, queries, metric):
    source = hnswlib.Index(metric, 96)
    source.init_index(300)
    source.add_items(vectors[:300], np.arange(300) + 2**40)
    source.mark_deleted(2**40 + 5)
    source.set_ef(300)
    index = VectorIndex.from_hnswlib(source)
    assert (len(index), index.metric, 2**40 + 5 in index) == (299, metric, False)
    labels, expected = source.knn_query(queries, 5)
    keys, found = index.search(queries, 5)
    assert np.mean(keys == labels) >= 0.99
    assert np.allclose(found, expected, atol=1e-2)
