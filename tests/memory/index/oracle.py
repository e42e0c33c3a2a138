"""Data for the index's tests, and brute force to judge it by."""

import numpy as np

from apollia_core.memory.index import VectorIndex


def embeddings(count, dim=96, seed=0):
    """Points near a 16-dimensional subspace, the same one for every seed."""
    basis = np.random.default_rng(dim).normal(size=(16, dim)) / 4
    random = np.random.default_rng([1, seed])
    return (random.normal(size=(count, 16)) @ basis + 0.2 * random.normal(size=(count, dim))).astype("f4")


def index_of(vectors, metric="cosine", threads=1):
    index = VectorIndex(vectors.shape[1], metric)
    index.add(range(len(vectors)), vectors, threads=threads)
    return index


def distances(queries, vectors, metric="cosine"):
    queries, vectors = np.asarray(queries, float), np.asarray(vectors, float)
    dots = queries @ vectors.T
    lengths = np.linalg.norm(queries, axis=1)[:, None], np.linalg.norm(vectors, axis=1)
    if metric == "l2":
        return lengths[0] ** 2 + lengths[1] ** 2 - 2 * dots
    return 1 - (dots if metric == "ip" else dots / lengths[0] / lengths[1])


def recall(index, queries, vectors, keys=None, k=10, **options):
    """The share of results as near as the kth true neighbour. A foreign or repeated key fails."""
    place = {int(key): row for row, key in enumerate(range(len(vectors)) if keys is None else keys)}
    true = distances(queries, vectors, index.metric)
    found, _ = index.search(queries, k, **options)
    assert found.shape == (len(queries), k)
    assert all(len(set(row)) == k for row in found.tolist())
    rows = np.array([[place[key] for key in row] for row in found.tolist()])
    return np.mean(np.take_along_axis(true, rows, 1) <= np.sort(true)[:, k - 1 : k] + 1e-9)
