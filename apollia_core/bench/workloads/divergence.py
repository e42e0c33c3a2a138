"""How far kernels move a model's predictions from those of the same weights in F32 arithmetic."""

from __future__ import annotations

import ctypes
import statistics
import threading
from array import array
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy as np
from llama_cpp import GGML_TYPE_F32, Llama
from numpy.typing import NDArray

from apollia_core.libllama.context import Context
from apollia_core.libllama.model import Model
from apollia_core.libllama.quantize import quantize

_TEXT = topics["objects"] + topics["execmodel"]  # English that comes with Python
_PASS_SIZES = (1, 2, 8, 21, 32)  # Each size takes another path through the kernels.
_LENGTH = sum(_PASS_SIZES)


def divergences(path: Path, threads: int, passages: int) -> tuple[float, float]:
    """The mean KL divergence, in nats a token, with our kernels and with llama.cpp's.

    An error in an early token reaches all the later ones, so many short passages say more than a long one.
    """
    with ExitStack() as stack:
        wide = Path(stack.enter_context(TemporaryDirectory())) / "f32.gguf"
        quantize(path, wide, "F32", requantise=True)
        reference = stack.enter_context(closing(_in_f32(wide, threads)))
        text = array("i", reference.tokenize(_TEXT.encode()))
        ours, theirs = list[float](), list[float]()
        sides = [(_open(stack, path, threads, own), kept) for own, kept in ((True, ours), (False, theirs))]
        for start in range(0, passages * _LENGTH, _LENGTH):
            reference.reset()  # type: ignore[no-untyped-call]
            reference.eval(passage := text[start : start + _LENGTH])
            exact = _log_softmax(reference.scores[:_LENGTH])
            for context, kept in sides:
                found = _log_softmax(_logits(context, passage, reference.n_vocab()))
                kept.append(float(np.sum(np.exp(exact) * (exact - found))) / _LENGTH)
        return statistics.fmean(ours), statistics.fmean(theirs)


def _in_f32(path: Path, threads: int) -> Llama:
    return Llama(
        str(path),
        n_ctx=_LENGTH,
        n_threads=threads,
        n_threads_batch=threads,
        type_k=GGML_TYPE_F32,
        type_v=GGML_TYPE_F32,
        flash_attn=False,
        logits_all=True,
        verbose=False,
    )


def _open(stack: ExitStack, path: Path, threads: int, own_kernels: bool) -> Context:
    model = stack.enter_context(closing(Model(path, gpu_layers=0, repack=not own_kernels)))
    context = Context(model, _LENGTH, 1, threads, threading.Lock(), own_kernels=own_kernels)
    return stack.enter_context(closing(context))


def _logits(context: Context, passage: array[int], vocabulary: int) -> NDArray[np.float32]:
    logits, start = np.empty((_LENGTH, vocabulary), np.float32), 0
    context.remove(0)
    for size in _PASS_SIZES:
        context.batch.clear()
        context.batch.add(passage[start : start + size], position=start, sequence=0, outputs=size)
        context.decode()
        for row in range(size):
            ctypes.memmove(logits[start + row].ctypes.data, context.batch.logits(row), 4 * vocabulary)
        start += size
    return logits


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
