import subprocess
import sys

import numpy as np
import pytest

from apollia_core.memory.index import VectorIndex
from tests.memory.index.oracle import embeddings, index_of

GOOD = [1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("keys", "vectors", "message"),
    [
        ([0, 9], [GOOD, [1, np.nan, 3]], "vector 1 holds NaN"),
        ([0, 9], [GOOD, [1, 1e300, 3]], "too large for float32"),
        ([0, 9], [GOOD, [0, 0, 0]], "vector 1 is zero"),
        ([0], [[1, 2]], r"3 dimensions.*\(1, 2\)"),
        ([0], [[GOOD]], "3 dimensions"),
        ([0], [["a", "b", "c"]], "real numbers"),
        ([0], [[1j, 2, 3]], "real numbers"),
        ([0, 9], [GOOD], "2 keys for 1 vectors"),
        ([0, -1], [GOOD, GOOD], "keys must be"),
        (np.array([0, -1]), [GOOD, GOOD], "keys must be"),
        ([0, 2**64], [GOOD, GOOD], "keys must be"),
        ([0, 1.5], [GOOD, GOOD], "keys must be"),
    ],
)
def test_a_refused_batch_changes_nothing(tmp_path, keys, vectors, message):
    index = index_of(embeddings(5, 3))
    index.save(tmp_path / "before")
    with pytest.raises(ValueError, match=message):
        index.add(keys, vectors)
    index.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"k": 0}, {"k": 1.5}, {"ef": -1}, {"threads": 0}, {"allow": ["a"]}]
    + [{"queries": query} for query in ([0, 0, 0], [1, np.inf, 1], [1, 2], 1.0)],
)
def test_a_bad_search(change):
    with pytest.raises(ValueError):
        index_of(embeddings(5, 3)).search(**{"queries": GOOD, "k": 1, **change})


@pytest.mark.parametrize("arguments", [(0,), (4097,), ("3",), (3, "hamming")])
def test_a_bad_index(arguments):
    with pytest.raises(ValueError):
        VectorIndex(*arguments)


def test_an_index_that_was_never_initialised():
    with pytest.raises(ValueError, match="initialised"):
        VectorIndex.__new__(VectorIndex).search(GOOD, 1)


def test_lists_float64_and_strided_arrays():
    vectors = embeddings(40, 8)
    expected = index_of(vectors).search(vectors, 3)
    strided = np.repeat(vectors, 2, axis=1)[:, ::2]
    for form in (vectors.tolist(), vectors.astype(float), vectors.astype(">f4"), vectors.T.copy().T, strided):
        index = VectorIndex(8)
        index.add(np.repeat(np.arange(40, dtype=np.int32), 2)[::2], form)
        assert np.array_equal(index.search(form, 3), expected)


def test_an_empty_index_and_empty_batches():
    index = VectorIndex(3)
    index.add([], [])
    assert (len(index), index.remove([4]), index.search(GOOD, 5)[0].shape) == (0, 0, (0,))
    index.add(2**64 - 1, GOOD)
    assert index.search(GOOD, 10**30, ef=10**30)[0].tolist() == [2**64 - 1]
    assert index.search(np.empty((0, 3)), 5)[0].shape == (0, 1)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_cosine_ignores_scale(scale):
    vectors = embeddings(300)
    assert index_of(vectors * scale).search(vectors[:50], 1)[0][:, 0].tolist() == list(range(50))


def test_l2_takes_zero_but_no_length_whose_square_could_overflow():
    index = index_of(np.zeros((300, 3)), "l2")
    assert index.search([3, 4, 0], 2)[1].tolist() == [25, 25]
    with pytest.raises(ValueError, match="limit"):
        index.add(1, [1e20, 0, 0])


def test_the_index_needs_no_model_and_no_database():
    code = (
        "import sys, apollia_core.memory.index; sys.exit(bool({'llama_cpp', 'sqlite3'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
