"""The vectors that the index is measured on, and their true neighbours."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from apollia_core.machine import cache_root, default_threads

Vectors = NDArray[np.float32]

WORDNET = Path("/usr/share/wordnet")
ENCODER = "Xenova/all-MiniLM-L6-v2"
K = 10
CHECKPOINT = 10_000  # An interrupted run keeps what it has embedded.


def glosses(count: int) -> list[str]:
    """A fixed random sample of the distinct glosses of Princeton's WordNet 3.0."""
    if not WORDNET.is_dir():
        raise FileNotFoundError(f"{WORDNET} is missing: install Debian's or Ubuntu's wordnet-base")
    distinct = {
        line.partition(" | ")[2].strip()
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"data.{part}").read_text().splitlines()
        if " | " in line
    }
    ordered = sorted(distinct)
    return [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))[:count]]


def onnx_embedder(threads: int) -> Callable[[list[str]], Vectors]:
    """all-MiniLM-L6-v2 in fp32 by ONNX Runtime, so that the data owes nothing to our own embedder."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    settings.padding = settings.truncation = None
    tokenizer = settings.compile()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"), options)

    def embed(texts: list[str]) -> Vectors:
        tokens = [tokenizer.encode(text).ids for text in texts]
        lengths = np.array([len(ids) for ids in tokens])
        vectors = np.empty((len(texts), 384), np.float32)
        for length in np.unique(lengths):  # Texts of one length need no padding.
            rows = np.flatnonzero(lengths == length)
            for batch in np.array_split(rows, -(-len(rows) * length // 512)):
                ids = np.array([tokens[row] for row in batch])
                feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
                vectors[batch] = session.run(None, feed)[0].mean(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    return embed


def embedded_glosses(count: int, threads: int | None = None) -> Vectors:
    """The vectors of `glosses(count)`, row for row. Each is computed once, and kept in the cache."""
    path = cache_root() / "bench" / "wordnet-minilm-v1.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    vectors: Vectors = np.load(path, mmap_mode="r") if path.exists() else np.empty((0, 384), np.float32)
    if len(vectors) < count:
        texts = glosses(count)
        if len(texts) < count:
            raise ValueError(f"WordNet has {len(texts):,} distinct glosses, not {count:,}")
        embed = onnx_embedder(threads or default_threads())
        for start in range(len(vectors), count, CHECKPOINT):
            vectors = np.concatenate([vectors, embed(texts[start : start + CHECKPOINT])])
            partial = path.with_suffix(f".{os.getpid()}.npy")
            np.save(partial, vectors)
            partial.replace(path)
    return np.array(vectors[:count])


def synthetic(count: int, dim: int) -> Vectors:
    """Unit vectors of low intrinsic dimension: 24 Gaussian factors, and a tenth of the variance in noise."""
    random = np.random.default_rng(0)
    basis = random.standard_normal((24, dim), np.float32) * np.float32(3 / 24**0.5)
    vectors = random.standard_normal((count, dim), np.float32)
    for start in range(0, count, CHECKPOINT):
        block = vectors[start : start + CHECKPOINT]
        block += random.standard_normal((len(block), 24), np.float32) @ basis
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return vectors


class Task:
    """Unit vectors to store under their row numbers, queries, and the right answers by brute force."""

    def __init__(self, vectors: Vectors, queries: Vectors) -> None:
        self.vectors, self.queries = vectors, queries
        self._bar = np.concatenate(
            [np.partition(block @ vectors.T, -K)[:, -K].copy() for block in np.array_split(queries, 20)]
        )

    def recall(self, found: Iterable[ArrayLike]) -> float:
        """Recall@10 of one list of rows for each query. A tie with the tenth neighbour counts as right."""
        hits = 0
        for query, bar, result in zip(self.queries, self._bar, found, strict=True):
            rows = np.unique(np.asarray(result).astype(np.int64))
            hits += int(np.count_nonzero(self.vectors[rows[rows >= 0]] @ query >= bar - 1e-6))
        return hits / (K * len(self.queries))
