import os

import numpy as np
import pytest

from apollia_core.errors import CorruptFile
from apollia_core.memory.index import VectorIndex
from tests.memory.index.oracle import embeddings, index_of

either_way = pytest.mark.parametrize("mmap", [False, True])


@pytest.fixture
def path(tmp_path):
    index = index_of(embeddings(40, 70))
    index.remove([3])
    index.save(tmp_path / "index")
    return tmp_path / "index"


@either_way
def test_a_loaded_index_answers_alike_and_can_change(tmp_path, mmap):
    vectors, path = embeddings(4000) + 1, tmp_path / "index"
    index = index_of(vectors)
    index.save(path)
    saved, loaded = path.read_bytes(), VectorIndex.load(path, mmap=mmap)
    assert np.array_equal(loaded.search(vectors[:50], 10), index.search(vectors[:50], 10))
    loaded.remove([0])
    loaded.add([5000, 5001], -vectors[:2])
    assert path.read_bytes() == saved
    loaded.save(path)
    assert VectorIndex.load(path).search(-vectors[1], 1)[0].tolist() == [5001]


@either_way
def test_an_empty_index(tmp_path, mmap):
    VectorIndex(5, "ip").save(tmp_path / "index")
    loaded = VectorIndex.load(tmp_path / "index", mmap=mmap)
    assert (len(loaded), loaded.dim, loaded.metric) == (0, 5, "ip")


@either_way
def test_a_wrong_length(path, mmap):
    whole = path.read_bytes()
    for damaged in [whole + b"\0", whole[:-1], *(whole[:size] for size in range(0, len(whole), 101))]:
        path.write_bytes(damaged)
        with pytest.raises(CorruptFile):
            VectorIndex.load(path, mmap=mmap)


@either_way
def test_a_flipped_bit_anywhere(path, mmap):
    whole = path.read_bytes()
    for at in [*range(128), *range(128, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(CorruptFile):
            index = VectorIndex.load(path, mmap=mmap)
            if mmap:
                index.save(path)


def test_a_mapped_index_checks_a_vector_when_it_reads_it(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 255]) + whole[-8:])
    index, query = VectorIndex.load(path, mmap=True), np.ones(70)
    assert index.search(query, 1, allow=[0])[0].tolist() == [0]
    with pytest.raises(CorruptFile, match="checksum"):
        index.search(query, 1, allow=[39])


def test_a_later_version_is_named(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(CorruptFile, match="version 2"):
        VectorIndex.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        VectorIndex(2).save(path)
    assert len(VectorIndex.load(path)) == 39
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_the_file_private(path):
    path.chmod(0o600)
    VectorIndex(2).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
