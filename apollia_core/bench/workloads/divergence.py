"""How far kernels move a model's predictions from those of the same weights in F32 arithmetic."""

from __future__ import annotations

import ctypes
import itertools
import threading
from array import array
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy as np
from llama_cpp import GGML_TYPE_F32, Llama
from numpy.typing import NDArray

from apollia_core.libllama.context import Context
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model
from apollia_core.libllama.quantize import quantize

_TEXT = topics["objects"] + topics["execmodel"]  # English that comes with Python
_PASS_SIZES = (1, 2, 8, 21, 32, 64)  # Each size takes another path through the kernels.


def divergences(path: Path, threads: int, tokens: int) -> tuple[float, float]:
    """The mean KL divergence, in nats a token, with our kernels and with llama.cpp's."""
    with TemporaryDirectory() as folder:
        quantize(path, wide := Path(folder) / "f32.gguf", "F32", requantise=True)
        exact = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32, "flash_attn": False, "logits_all": True}
        sizes = {"n_ctx": tokens, "n_threads": threads, "n_threads_batch": threads}
        with closing(Llama(str(wide), verbose=False, **exact, **sizes)) as llama:  # type: ignore[arg-type]
            text = array("i", llama.tokenize(_TEXT.encode())[:tokens])
            llama.eval(text)
            reference = _log_softmax(llama.scores[: len(text)])
    ours, theirs = (
        float(np.mean(np.sum(np.exp(reference) * (reference - _log_softmax(logits)), axis=1)))
        for logits in (_logits(path, threads, text, own_kernels) for own_kernels in (True, False))
    )
    return ours, theirs


def _logits(path: Path, threads: int, text: array[int], own_kernels: bool) -> NDArray[np.float32]:
    with (
        closing(Model(path, gpu_layers=0, repack=not own_kernels)) as model,
        closing(Context(model, len(text), 1, threads, threading.Lock(), own_kernels=own_kernels)) as context,
    ):
        logits = np.empty((len(text), api.llama_vocab_n_tokens(model.vocab_pointer)), np.float32)
        start, sizes = 0, itertools.cycle(_PASS_SIZES)
        while tokens := text[start : start + next(sizes)]:
            context.batch.clear()
            context.batch.add(tokens, position=start, sequence=0, outputs=len(tokens))
            context.decode()
            for row in range(len(tokens)):
                ctypes.memmove(logits[start + row].ctypes, context.batch.logits(row), logits[0].nbytes)
            start += len(tokens)
        return logits


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
