"""Ways to run one operation: in llama.cpp, on each target of this CPU, and on the others by emulation."""

import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest

from apollia_core.libllama import ggml, kernels, simd

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
Q8_0 = gguf.GGMLQuantizationType.Q8_0
NATIVE = simd.runnable_targets()
EMULATED = [name for name in ("avx512-vnni", "avx-vnni", "neon-dot") if name not in NATIVE]


class Product(NamedTuple):
    kind: gguf.GGMLQuantizationType
    stored: np.ndarray  # [expert][row][byte]
    inputs: np.ndarray  # [token][slot, or one for all][depth]
    choices: np.ndarray | None = None  # [token][slot]

    def node(self, graph):
        weights = graph.weights(self.stored, self.kind, self.inputs.shape[-1])
        if self.choices is None:
            return graph.node("mul_mat", weights, graph.tensor(self.inputs[:, 0]))
        return graph.node("mul_mat_id", weights, graph.tensor(self.inputs), graph.tensor(self.choices))

    def for_driver(self):
        (experts, rows, _), (tokens, inputs, depth) = self.stored.shape, self.inputs.shape
        slots = 1 if self.choices is None else self.choices.shape[1]
        return "matmul", (int(self.kind), depth, rows, experts, tokens, slots, inputs), self[1:]

    def exact(self):
        weights = gguf.dequantize(self.stored, self.kind).astype(float)
        if self.choices is None:
            return (self.inputs[:, 0] @ weights[0].T).ravel()
        products = weights[self.choices] @ self.inputs[..., None].astype(float)
        return np.where(self.choices[..., None] < 0, 0, products[..., 0]).ravel()


class Attention(NamedTuple):
    q: np.ndarray  # [head][row][key size]
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray
    sinks: np.ndarray | None = None

    @property
    def in_bytes(self):
        """Whether `k` and `v` are the bytes of Q8_0 rows."""
        return self.k.dtype == np.uint8

    @property
    def cache(self):
        return [gguf.dequantize(x, Q8_0) if self.in_bytes else x for x in (self.k, self.v)]

    def node(self, graph):
        k, v = (
            graph.weights(stored, Q8_0, x.shape[2]) if self.in_bytes else graph.tensor(x)
            for stored, x in zip((self.k, self.v), self.cache, strict=True)
        )
        operands = graph.tensor(self.q), k, v, graph.tensor(self.mask)
        node = graph.node("flash_attn_ext_rows", *operands, None, self.q.shape[2] ** -0.5, 0.0, 0.0)
        if self.sinks is not None:
            ggml.function("flash_attn_ext_add_sinks")(node, graph.tensor(self.sinks))
        return node

    def for_driver(self):
        k, v = self.cache
        return "attention", (*self.q.shape[:2], *k.shape, v.shape[2], int(self.in_bytes)), self

    def exact(self):
        k, v = (np.repeat(x, len(self.q) // len(x), 0).astype(float) for x in self.cache)
        scores = self.q @ k.transpose(0, 2, 1) * self.q.shape[2] ** -0.5 + self.mask
        weights = np.exp(scores - (top := scores.max(-1, keepdims=True)))
        sinks = 0 if self.sinks is None else np.exp(self.sinks[:, None, None] - top)
        return (weights / (weights.sum(-1, keepdims=True) + sinks) @ v).transpose(1, 0, 2).ravel()


def in_llama_cpp(operation):
    with ggml.Graph(32 << 20) as graph:
        return graph.compute(operation.node(graph), 1)


def in_this_process(target, model_type=Q8_0):
    def run(operation, threads):
        with ggml.Graph(32 << 20) as graph:
            hook = kernels.new_hook(threads, target=target)
            ones = np.ones((1, 1, 32), np.float32)  # Too few rows to be taken, but it tells the model's type.
            hook.visit(Product(model_type, ggml.quantise(ones, model_type), ones).node(graph))
            hook.visit(node := operation.node(graph))
            assert hook.adopted == 1
            return graph.compute(node, min(threads, 2))  # OpenMP may grant fewer threads than planned for.

    return run


def in_driver(target, folder):
    program, sources = folder / "driver", [HERE / "driver.c"]
    if target == "neon-dot":
        compiler, command = (
            ["aarch64-linux-gnu-gcc", "-O1", "-static"],
            ["qemu-aarch64", "-cpu", "max", program],
        )
        if not (shutil.which(compiler[0]) and shutil.which(command[0])):
            pytest.skip("needs Debian's gcc-aarch64-linux-gnu and qemu-user")
        sources += (CSRC / "engine/targets").glob("*.c")
    else:
        if "avx2" not in NATIVE or platform.system() != "Linux":
            pytest.skip("the emulation needs AVX2 and GCC")
        compiler, command = ["gcc", "-O0", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"], [program]
        sources.append(source := folder / "target.c")
        source.write_text(f"""
            #include "{HERE / "emulated_x86.h"}"
            #define KERNELS emulated
            #define NAME "{target}"
            #define SIMD "{target.replace("-", "_")}.h"
            #include "engine/targets/target.h"
            const apollia_kernels *apollia_runnable_kernels(int rank) {{ return &emulated; }}
        """)
    subprocess.run([*compiler, f"-I{CSRC}", *sources, "-o", program, "-pthread", "-lm"], check=True)

    def run(operation, threads):
        name, sizes, arrays = operation.for_driver()
        blobs = [b"" if array is None else array.tobytes() for array in arrays]
        given = b"".join(len(blob).to_bytes(8, "little") + blob for blob in blobs)
        output = subprocess.check_output([*command, name, str(threads), *map(str, sizes)], input=given)
        ran_on, _, result = output.partition(b"\n")
        assert ran_on.decode() == target
        return np.frombuffer(result, np.float32)

    return run
