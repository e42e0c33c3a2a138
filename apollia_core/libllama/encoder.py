"""A context that turns token sequences into pooled vectors."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import BackendError, ModelLoadError
from apollia_core.libllama import kernels
from apollia_core.libllama.library import api, captured_errors
from apollia_core.libllama.model import Model

_POOLING = {
    api.LLAMA_POOLING_TYPE_MEAN: "mean",
    api.LLAMA_POOLING_TYPE_CLS: "cls",
    api.LLAMA_POOLING_TYPE_LAST: "last",
}


class Encoder:
    """Used by one thread at a time. No sequence may be longer than the model's positions: that aborts."""

    MAX_SEQUENCES = 64

    def __init__(self, model: Model, *, max_tokens: int, threads: int) -> None:
        self._model = model
        self.dimensions = model.embedding_size
        capacity = max(max_tokens, self.MAX_SEQUENCES)
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = capacity
        params.n_seq_max = self.MAX_SEQUENCES
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.kv_unified = params.no_perf = True
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._kernels = kernels.install(params, model)
        with captured_errors() as errors:
            self._context = api.llama_init_from_model(model.pointer, params)
        if not self._context:
            raise ModelLoadError(f"cannot embed with {model.path}: {'; '.join(errors)}")
        self.pooling = _POOLING.get(api.llama_pooling_type(self._context), "")
        if not self.pooling:
            self.close()
            raise ModelLoadError(f"{model.path} is not an embedding model: it declares no pooling")

        self._tokens, self._positions, self._sequences = np.zeros((3, capacity), np.int32)
        self._ones = np.ones(capacity, np.int32)
        self._outputs = np.ones(capacity, np.int8)
        self._rows = self._sequences.ctypes.data + 4 * np.arange(capacity, dtype=np.uintp)
        integers = ctypes.POINTER(ctypes.c_int32)
        self._batch = api.llama_batch(
            token=self._tokens.ctypes.data_as(integers),
            pos=self._positions.ctypes.data_as(integers),
            n_seq_id=self._ones.ctypes.data_as(integers),
            seq_id=ctypes.cast(self._rows.ctypes.data, ctypes.POINTER(integers)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def encode(self, sequences: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """One row for each sequence, all evaluated in one pass."""
        lengths = [len(sequence) for sequence in sequences]
        self._batch.n_tokens = total = sum(lengths)
        self._tokens[:total] = list(itertools.chain.from_iterable(sequences))
        self._positions[:total] = list(itertools.chain.from_iterable(map(range, lengths)))
        self._sequences[:total] = np.repeat(np.arange(len(lengths)), lengths)
        if memory := api.llama_get_memory(self._context):  # Embedders built on a chat model have a cache.
            api.llama_memory_clear(memory, False)
        with captured_errors() as errors:
            status = (api.llama_decode if memory else api.llama_encode)(self._context, self._batch)
        if status:
            raise BackendError(f"cannot embed with {self._model.path}: {'; '.join(errors) or status}")
        vectors = np.empty((len(sequences), self.dimensions), np.float32)
        for row, vector in enumerate(vectors):
            ctypes.memmove(
                vector.ctypes.data, api.llama_get_embeddings_seq(self._context, row), vector.nbytes
            )
        return vectors

    def close(self) -> None:
        if self._context:
            api.llama_free(self._context)
            self._context = None
