"""A llama.cpp context for generation: one KV cache that all sequences share."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from array import array
from typing import TypeAlias

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import BackendError, ModelLoadError
from apollia_core.libllama import ggml, kernels
from apollia_core.libllama.batch import Batch
from apollia_core.libllama.devices import Footprint, footprint
from apollia_core.libllama.graph_hook import GraphHook
from apollia_core.libllama.library import address_of, api, captured_errors
from apollia_core.libllama.model import Model

State: TypeAlias = NDArray[np.uint8]

_BYTES = ctypes.POINTER(ctypes.c_uint8)


class Context:
    """Not thread-safe. Holds at most `capacity` tokens, over `sequences` ids."""

    def __init__(
        self,
        model: Model,
        capacity: int,
        sequences: int,
        threads: int,
        compute_lock: threading.Lock,
        *,
        own_kernels: bool,
        cache_type: str = "f16",
    ) -> None:
        self.capacity = capacity
        self.sequences = sequences
        self.threads = threads
        self.can_rewind = model.can_rewind
        self.is_recurrent = model.is_recurrent
        self._model = model
        self._compute_lock = compute_lock
        self._cache_type = cache_type
        self.max_outputs = 128
        self.batch_size = 512 if model.on_gpu else 160

        params = api.llama_context_default_params()
        params.n_ctx = max(capacity, self.batch_size)  # llama.cpp cuts the batch down to the context.
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_seq_max = self.sequences
        params.n_outputs_max = self.max_outputs
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = getattr(api, f"GGML_TYPE_{cache_type.upper()}")
        params.kv_unified = params.no_perf = True
        params.swa_full = True  # llama.cpp never reuses a shared cell, however far behind the window.
        self._kernels = kernels.install(params, model) if own_kernels else kernels.SWITCHED_OFF
        with captured_errors() as errors:
            self._pointer = api.llama_init_from_model(model.pointer, params)
        if not self._pointer:
            raise ModelLoadError(
                f"cannot make a cache of {capacity} tokens for {model.path}: {' '.join(errors)}"
            )
        self._memory = api.llama_get_memory(self._pointer)
        if not self._memory:
            self.close()
            raise ModelLoadError(f"{model.path} cannot generate text; pass it as embedding_model")
        if model.adapter:
            adapters = (api.llama_adapter_lora_p_ctypes * 1)(model.adapter)
            api.llama_set_adapters_lora(self._pointer, adapters, 1, (ctypes.c_float * 1)(1))
        self.batch = Batch(self._pointer, self.batch_size, self.max_outputs, address_of)
        if self._kernels.hook and sys.platform == "linux":
            self._release_empty_cache(self._kernels.hook)

    def _release_empty_cache(self, hook: GraphHook) -> None:
        """llama.cpp zeroes the whole cache, which makes all of it resident. One pass shows where it is."""
        self.probe()
        if hook.key_buffer:
            ggml.release_pages(hook.key_buffer)

    def probe(self) -> None:
        """Evaluate one token in the empty cache, and forget it."""
        self.batch.clear()
        self.batch.add(array("i", [0]), position=0, sequence=0, outputs=1)
        self.decode()
        self.remove(0)

    def footprint(self) -> Footprint:
        return footprint(self._pointer)

    @property
    def kernels(self) -> str:
        return self._kernels.description

    def kernel_shares(self) -> tuple[float, dict[str, float]]:
        """Any thread may ask."""
        return self._kernels.shares()

    def decode(self, embeddings: NDArray[np.float32] | None = None) -> float:
        """Evaluate `batch`, and return the seconds that it took."""
        with self._compute_lock, captured_errors() as errors:
            self._model.check_unchanged()
            start = time.perf_counter()
            if status := self.batch.decode(embeddings):
                raise BackendError(f"llama_decode returned {status}. {' '.join(errors)}")
            return time.perf_counter() - start

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        """Let `target` hold the same cells as `source`, copying nothing. Only `can_rewind` allows a part."""
        api.llama_memory_seq_cp(self._memory, source, target, start, end)

    def remove(self, sequence: int, start: int = -1, end: int = -1) -> None:
        if not api.llama_memory_seq_rm(self._memory, sequence, start, end):
            raise BackendError(f"llama.cpp cannot cut this model's state at token {start}")

    def state_size(self, sequence: int) -> int:
        return int(api.llama_state_seq_get_size(self._pointer, sequence))

    def save_state(self, sequence: int) -> State:
        state = np.empty(self.state_size(sequence), np.uint8)
        api.llama_state_seq_get_data(self._pointer, state.ctypes.data_as(_BYTES), state.size, sequence)
        return state

    def load_state(self, sequence: int, state: State) -> bool:
        # Unlike loading from a file, this returns on a short state instead of aborting.
        return bool(
            api.llama_state_seq_set_data(self._pointer, state.ctypes.data_as(_BYTES), state.size, sequence)
        )

    def state_identity(self) -> str:
        """Differs whenever a saved state might not mean the same to this context."""
        file = self._model.path.stat()
        build = (llama_cpp.__version__, api.llama_version(), api.llama_print_system_info())
        parts = (self._model.path.resolve(), file.st_size, file.st_mtime_ns, build, self._kernels.family)
        unusual = [self._cache_type != "f16" and self._cache_type, self._model.adapter_identity]
        return repr((*parts, *filter(None, unusual)))

    def close(self) -> None:
        if self._pointer:
            api.llama_free(self._pointer)
            self._pointer = None
