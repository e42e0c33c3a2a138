"""A loaded GGUF file."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.devices import host_buffer_type
from apollia_core.libllama.library import api, captured_errors

_NO_DEVICES = ctypes.c_void_p()


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def file_identity(path: Path) -> str:
    status = path.stat()
    return repr((path.resolve(), status.st_size, status.st_mtime_ns))


class Model:
    """Owns a `llama_model`. Close its contexts before it.

    With `sizes_only`, neither it nor its contexts take memory: they only tell how much they would.
    """

    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int | None = None,
        cpu_expert_layers: Sequence[int] = (),
        vocab_only: bool = False,
        sizes_only: bool = False,
        repack: bool = True,
    ) -> None:
        self.path = path
        self._file: int | None = None
        self.adapter: object = None
        self.adapter_identity = ""
        with captured_errors() as errors:
            self.on_gpu: bool = gpu_layers != 0 and not vocab_only and api.llama_supports_gpu_offload()
            params = api.llama_model_default_params()
            if not self.on_gpu:  # Otherwise llama.cpp takes memory on every GPU, with no layer there.
                params.devices = ctypes.addressof(_NO_DEVICES)
            params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
            if cpu_expert_layers:
                pattern = rf"^blk\.({'|'.join(map(str, cpu_expert_layers))})\.ffn_\w+_(ch)?exps"
                self._overrides = (_Override * 2)(_Override(pattern.encode(), host_buffer_type()))
                params.tensor_buft_overrides = ctypes.addressof(self._overrides)
            if sizes_only:
                params.no_alloc, params.load_mode = True, api.LLAMA_LOAD_MODE_NONE
            params.vocab_only = vocab_only
            params.use_extra_bufts = repack
            self.pointer = api.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise ModelLoadError(f"cannot load {path}: {errors[0] if errors else 'not a valid GGUF file'}")
        self.vocab_pointer = api.llama_model_get_vocab(self.pointer)
        if not (vocab_only or sizes_only):
            self._file = os.open(path, os.O_RDONLY)
            self._loaded_state = self._state(self._file)

    def adapt(self, path: Path) -> None:
        """Load a LoRA adapter, which every later context applies. It is freed with the model."""
        with captured_errors() as errors:
            self.adapter = api.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not self.adapter:
            raise ModelLoadError(
                f"cannot apply the adapter {path}: {errors[0] if errors else 'it is not one'}"
            )
        if api.llama_adapter_get_alora_n_invocation_tokens(self.adapter):
            raise ModelLoadError(f"{path} is an activated LoRA, for part of a prompt: that is not supported")
        self.adapter_identity = file_identity(path)

    def check_unchanged(self) -> None:
        """The weights are mapped: overwritten they give nonsense, and cut they kill the process."""
        if self._file is not None and self._state(self._file) != self._loaded_state:
            raise ModelLoadError(f"{self.path} has changed since it was loaded: create a new Runtime")

    @staticmethod
    def _state(file: int) -> tuple[int, int]:
        status = os.fstat(file)
        return status.st_size, status.st_mtime_ns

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
    def parameters(self) -> int:
        return int(api.llama_model_n_params(self.pointer))

    @property
    def layers(self) -> int:
        return int(api.llama_model_n_layer(self.pointer))

    @property
    def has_experts(self) -> bool:
        return int(self.metadata(f"{self.metadata('general.architecture')}.expert_count") or 0) > 0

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
        if self._file is not None:
            os.close(self._file)
            self._file = None
