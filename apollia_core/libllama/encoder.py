"""A context that turns token sequences into pooled vectors, or into a cross-encoder's scores."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import BackendError, ModelLoadError
from apollia_core.libllama import ggml, kernels
from apollia_core.libllama.batch import Batch
from apollia_core.libllama.library import address_of, api, captured_errors
from apollia_core.libllama.model import Model

_POOLING = {
    api.LLAMA_POOLING_TYPE_MEAN: "mean",
    api.LLAMA_POOLING_TYPE_CLS: "cls",
    api.LLAMA_POOLING_TYPE_LAST: "last",
}


class Encoder:
    """Used by one thread at a time. No sequence may be longer than the model's positions: that aborts."""

    MAX_SEQUENCES = 64

    def __init__(
        self, model: Model, *, max_tokens: int, threads: int, own_kernels: bool, ranks: bool = False
    ) -> None:
        self._model = model
        self.dimensions = 1 if ranks else model.embedding_size
        if ranks and not _is_cross_encoder(model):
            raise ModelLoadError(f"{model.path} is not a BERT-style cross-encoder with one score")
        capacity = max(max_tokens, self.MAX_SEQUENCES)
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = capacity
        params.n_seq_max = self.MAX_SEQUENCES
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.kv_unified = params.no_perf = True
        if ranks:  # Many published files do not declare it.
            params.pooling_type = api.LLAMA_POOLING_TYPE_RANK
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.kernels = kernels.install(params, model) if own_kernels else kernels.SWITCHED_OFF
        with captured_errors() as errors:
            self._context = api.llama_init_from_model(model.pointer, params)
        if not self._context:
            raise ModelLoadError(f"cannot embed with {model.path}: {'; '.join(errors)}")
        self.pooling = "rank" if ranks else _POOLING.get(api.llama_pooling_type(self._context), "")
        if not self.pooling:
            self.close()
            raise ModelLoadError(
                f"{model.path} is not an embedding model: it declares no pooling into a vector"
            )
        self._batch = Batch(self._context, capacity, capacity, address_of)

    def encode(self, sequences: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """One row for each sequence, all evaluated in one pass."""
        self._model.check_unchanged()
        self._batch.clear()
        for number, tokens in enumerate(sequences):
            self._batch.add(array("i", tokens), position=0, sequence=number, outputs=len(tokens))
        if memory := api.llama_get_memory(self._context):  # Embedders built on a chat model have a cache.
            api.llama_memory_clear(memory, False)
        with captured_errors() as errors:
            status = self._batch.decode()  # Without a cache, llama_decode calls llama_encode.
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


def _is_cross_encoder(model: Model) -> bool:
    return (
        any(tensor.name == "cls.output.weight" for tensor in ggml.stored_tensors(model.path))
        and api.llama_model_n_cls_out(model.pointer) == 1
        and model.metadata("tokenizer.chat_template.rerank") is None  # Those are chat models, with a prompt.
    )
