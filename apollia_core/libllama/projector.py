"""A vision model's image encoder, which libmtmd runs from a second GGUF file."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from apollia_core.errors import BackendError, ModelLoadError, UnsupportedContent
from apollia_core.libllama import ggml, kernels
from apollia_core.libllama.graph_hook import operation_of
from apollia_core.libllama.library import api, captured_errors, route_logs
from apollia_core.libllama.model import Model

_TURN_SECONDS = 0.04  # of encoding, before the chat model gets a forward pass


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytes


@functools.cache
def _mtmd() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise UnsupportedContent(
            "llama-cpp-python was built without libmtmd, which reads images: run `make images`, or "
            "`pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python` at its present version"
        ) from None
    route_logs(mtmd_cpp.mtmd_log_set)
    return mtmd_cpp


class Projector:
    """Any thread may call `layout`, and one at a time `encode`. Close it before its model."""

    def __init__(
        self, path: Path, model: Model, threads: int, compute_lock: threading.Lock, *, own_kernels: bool
    ) -> None:
        self._mtmd = mtmd = _mtmd()
        self.width = int(api.llama_model_n_embd_inp(model.pointer))
        self._compute_lock = compute_lock
        self._is_wanted: Callable[[], bool] = lambda: True
        self._turn_began = 0.0
        self._hook = kernels.hook_for(path, threads) if own_kernels and not model.on_gpu else None
        ops = ggml.op_numbers()
        self._slow_operations = {ops["dense"], ops["attention"], ops["custom"]}
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.warmup = model.on_gpu, threads, False
        params.print_timings = False
        params.cb_eval = self._callback = api.ggml_backend_sched_eval_callback(self._between_nodes)
        with captured_errors() as errors:
            self._pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._pointer:
            raise ModelLoadError(f"cannot load the projector {path}: {' '.join(errors) or 'it is not one'}")
        refusals = {
            "its projector reads no images": not mtmd.mtmd_support_vision(self._pointer),
            "it gives an image several position dimensions (M-RoPE)": mtmd.mtmd_decode_use_mrope(
                self._pointer
            ),
            "it attends in both directions within an image": mtmd.mtmd_decode_use_non_causal(
                self._pointer, None
            ),
        }
        if reason := next((reason for reason, holds in refusals.items() if holds), None):
            self.close()
            name = model.metadata("general.architecture")
            raise UnsupportedContent(f"the local engine cannot show images to this {name} model: {reason}")

    def layout(self, width: int, height: int) -> array[int]:
        """The tokens that stand for an image of this size: markers, and -1 for each row of embeddings."""
        tokens = array("i")
        with self._chunks(width, height, None) as chunks:
            for chunk, count, is_image in chunks:
                text = (
                    None
                    if is_image
                    else self._mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
                )
                tokens.extend([-1] * count if text is None else text[:count])
        return tokens

    def encode(self, pixels: Pixels, is_wanted: Callable[[], bool]) -> NDArray[np.float32] | None:
        """A row for each token of the layout. None if `is_wanted`, once false, has stopped the work."""
        mtmd, self._is_wanted = self._mtmd, is_wanted
        with self._chunks(*pixels) as chunks:
            rows = np.zeros((sum(count for _, count, _ in chunks), self.width), np.float32)
            start = 0
            for chunk, count, is_image in chunks:
                if is_image:
                    with self._compute_lock, captured_errors() as errors:
                        self._turn_began = time.perf_counter()
                        status = mtmd.mtmd_encode_chunk(self._pointer, chunk)
                    if not is_wanted():
                        return None
                    if status:
                        raise BackendError(f"encoding an image failed: {' '.join(errors)}")
                    output = mtmd.mtmd_get_output_embd(self._pointer)
                    rows[start : start + count] = np.ctypeslib.as_array(output, (count, self.width))
                start += count
        return rows

    def close(self) -> None:
        if self._pointer:
            self._mtmd.mtmd_free(self._pointer)
            self._pointer = self._callback = None

    def _between_nodes(self, node: int, is_asking: bool, _data: object) -> bool:
        """A tile takes seconds on a CPU, so the encoder lets streams have passes in between."""
        if is_asking:
            if self._hook:
                self._hook.visit(node)
            return operation_of(node) in self._slow_operations  # The graph pauses after each of these.
        if time.perf_counter() - self._turn_began > _TURN_SECONDS:
            self._compute_lock.release()
            time.sleep(0.0001)  # A lock keeps no queue: the engine must wake before we ask again.
            self._compute_lock.acquire()
            self._turn_began = time.perf_counter()
        return self._is_wanted()

    @contextmanager
    def _chunks(self, width: int, height: int, rgb: bytes | None) -> Iterator[list[tuple[int, int, bool]]]:
        """Each chunk, its number of tokens, and whether it is part of the image itself."""
        mtmd = self._mtmd
        with ExitStack() as stack:
            bitmap = mtmd.mtmd_bitmap_init(
                width, height, ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
            )
            stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            stack.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
            marker = mtmd.mtmd_default_marker()
            text = mtmd.mtmd_input_text(
                text=marker, text_len=len(marker), add_special=False, parse_special=True
            )
            with captured_errors() as errors:
                if mtmd.mtmd_tokenize(
                    self._pointer, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1
                ):
                    raise ValueError(
                        f"the model cannot take an image of {width} by {height}: {' '.join(errors)}"
                    )
            found = [
                mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))
            ]
            yield [
                (
                    chunk,
                    mtmd.mtmd_input_chunk_get_n_tokens(chunk),
                    mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT,
                )
                for chunk in found
            ]
