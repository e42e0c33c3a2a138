"""The vectors that the index is measured on, and their true neighbours."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_hexdigest

from apollia_core import Runtime
from apollia_core.machine import cache_root, default_threads

Vectors = NDArray[np.float32]

WORDNET = Path("/usr/share/wordnet")
ENCODER = "Xenova/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-embedding-278m-multilingual"
K = 10
CHECKPOINT = 10_000  # An interrupted run keeps what it has embedded.


def wordnet_lines() -> list[str]:
    """One for each sense in Princeton's WordNet 3.0."""
    if not WORDNET.is_dir():
        raise FileNotFoundError(f"{WORDNET} is missing: install Debian's or Ubuntu's wordnet-base")
    files = [WORDNET / f"data.{part}" for part in ("noun", "verb", "adj", "adv")]
    return [line for file in files for line in file.read_text().splitlines() if " | " in line]


def glosses(count: int) -> list[str]:
    """A fixed random sample of WordNet's distinct glosses."""
    distinct = {line.partition(" | ")[2].strip() for line in wordnet_lines()}
    ordered = sorted(distinct)
    return [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))[:count]]


def onnx_session(path: str | Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def plain_tokenizer(path: str | Path) -> Any:
    from tokenizers import Tokenizer

    settings = Tokenizer.from_file(str(path))
    settings.padding = settings.truncation = None
    return settings.compile()


def equal_lengths(tokens: list[list[int]]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.int64]]]:
    """Batches of about 512 tokens that need no padding: their rows, and their tokens."""
    lengths = np.array([len(ids) for ids in tokens])
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, min(len(rows), -(-len(rows) * length // 512))):
            yield batch, np.array([tokens[row] for row in batch])


def onnx_embedder(threads: int) -> Callable[[list[str]], Vectors]:
    """all-MiniLM-L6-v2 in fp32 by ONNX Runtime, so that the data owes nothing to our own embedder."""
    from huggingface_hub import hf_hub_download

    tokenizer = plain_tokenizer(hf_hub_download(ENCODER, "tokenizer.json"))
    session = onnx_session(hf_hub_download(ENCODER, "onnx/model.onnx"), threads)

    def embed(texts: list[str]) -> Vectors:
        vectors = np.empty((len(texts), 384), np.float32)
        for rows, ids in equal_lengths([tokenizer.encode(text).ids for text in texts]):
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            vectors[rows] = session.run(None, feed)[0].mean(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    return embed


def embedded_glosses(count: int, threads: int | None = None, model: str = "minilm") -> Vectors:
    """The vectors of `glosses(count)`, row for row, by "minilm" (384 dimensions) or "granite" (768)."""
    if len(texts := glosses(count)) < count:
        raise ValueError(f"WordNet has {len(texts):,} distinct glosses, not {count:,}")

    def embed(texts: list[str]) -> Vectors:
        if model == "minilm":
            return onnx_embedder(threads or default_threads())(texts)
        with Runtime(embedding_model=GRANITE, threads=threads) as runtime:
            return runtime.blocking.embed_many(texts)

    return _kept(f"wordnet-{model}-v1", texts, embed)


def kept_vectors(label: str, texts: list[str], embed: Callable[[list[str]], Vectors]) -> Vectors:
    """`embed(texts)`, computed once for this label."""
    return _kept(xxh3_64_hexdigest(json.dumps([label, texts]).encode()), texts, embed)


def _kept(name: str, texts: list[str], embed: Callable[[list[str]], Vectors]) -> Vectors:
    path = cache_root() / "bench" / f"{name}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    parts: list[Vectors] = [np.load(path, mmap_mode="r")] if path.exists() else []
    for start in range(sum(map(len, parts)), len(texts), CHECKPOINT):
        parts = [np.concatenate([*parts, embed(texts[start : start + CHECKPOINT])])]
        partial = path.with_suffix(f".{os.getpid()}.npy")
        np.save(partial, parts[0])
        partial.replace(path)
    return np.array(parts[0][: len(texts)])


class Precomputed:
    """An embedder that looks texts' vectors up. Any other text gets the first one's."""

    def __init__(self, texts: list[str], vectors: Vectors) -> None:
        self.identity = {"model": "precomputed"}
        self._rows = {text: row for row, text in enumerate(texts)}
        self.vectors = vectors

    async def embed(self, texts: list[str], *, kind: str) -> Vectors:
        return self.vectors[[self._rows.get(text, 0) for text in texts]]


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
