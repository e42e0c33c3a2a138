"""A loaded GGUF file."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.library import api, captured_errors


class Model:
    """Owns a `llama_model`. Close its contexts before it."""

    def __init__(
        self, path: Path, *, gpu_layers: int | None = None, vocab_only: bool = False, repack: bool = True
    ) -> None:
        self.path = path
        with captured_errors() as errors:
            self.on_gpu: bool = gpu_layers != 0 and api.llama_supports_gpu_offload()
            params = api.llama_model_default_params()
            params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
            params.vocab_only = vocab_only
            params.use_extra_bufts = repack
            self.pointer = api.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise ModelLoadError(f"cannot load {path}: {errors[0] if errors else 'not a valid GGUF file'}")
        self.vocab_pointer = api.llama_model_get_vocab(self.pointer)

    def metadata(self, key: str) -> str | None:
        """A scalar GGUF value as text."""
        size = api.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        api.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    @property
    def trained_context(self) -> int:
        return int(api.llama_model_n_ctx_train(self.pointer))

    @property
    def embedding_size(self) -> int:
        return int(api.llama_model_n_embd_out(self.pointer))

    @property
    def cache_bytes_per_token(self) -> int:
        """An estimate for an f16 KV cache, high for models in which not every layer attends."""
        heads = max(1, api.llama_model_n_head(self.pointer))
        head_size = self.metadata(f"{self.metadata('general.architecture')}.attention.key_length")
        width = int(head_size or api.llama_model_n_embd(self.pointer) // heads)
        kv_heads = max(1, api.llama_model_n_head_kv(self.pointer))
        return int(4 * width * kv_heads * api.llama_model_n_layer(self.pointer))

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer folds all of a sequence into one state, as in Mamba and the hybrids."""
        return bool(api.llama_model_is_recurrent(self.pointer) or api.llama_model_is_hybrid(self.pointer))

    @property
    def can_rewind(self) -> bool:
        """Whether a sequence can be cut at any token. llama.cpp overwrites what has left a sliding window."""
        return not self.is_recurrent and api.llama_model_n_swa(self.pointer) == 0

    def close(self) -> None:
        if self.pointer:
            api.llama_model_free(self.pointer)
            self.pointer = self.vocab_pointer = None
