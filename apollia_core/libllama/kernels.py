"""Switches a context to our CPU kernels, wherever they are right and not slower than llama.cpp's."""

from __future__ import annotations

import ctypes
import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from apollia_core.libllama import ggml, kernel_check, kernel_race, simd
from apollia_core.libllama.graph_hook import GraphHook
from apollia_core.libllama.kernel_race import Product, Result
from apollia_core.libllama.library import address_of, api, logger, start
from apollia_core.libllama.model import Model
from apollia_core.machine import cache_root, processor_name

_LEAST_RACED_SHARE = 0.02  # of a model's bytes
_FAMILIES = {"avx512-vnni": "avx2", "avx-vnni": "avx2", "neon-dot": "portable"}


@dataclass(frozen=True)
class Kernels:
    """Keep this alive as long as the context."""

    description: str
    hook: GraphHook | None = None

    @property
    def family(self) -> str:
        """Part of the disk cache's keys. One architecture's instruction sets can share its entries."""
        return _FAMILIES.get(self.description, self.description)

    def shares(self) -> tuple[float, dict[str, float]]:
        """Our share of the multiplications so far, and llama.cpp's share by its reasons."""
        if not self.hook:
            return 0.0, {self.description: 1.0}
        work = self.hook.work()
        total = sum(count for _, _, count in work)
        shares: dict[str, float] = {}
        for template, kind, count in work:
            reason = template.format(_type_name(kind))
            shares[reason] = shares.get(reason, 0.0) + count
        return shares.pop("", 0.0) / (total or 1), {reason: count / total for reason, count in shares.items()}


SWITCHED_OFF = Kernels("llama.cpp (chosen)")


def new_hook(threads: int, *, target: str | None = None) -> GraphHook:
    start()
    # BLAS and other accelerators take matrix products in host memory, and know no custom operations.
    cpu_is_alone = ggml.function("backend_dev_count")() == 1
    is_host = address_of("ggml_backend_buffer_is_host")
    target = target or simd.chosen_target()
    return GraphHook(ggml.op_numbers(), is_host, threads, matmul=cpu_is_alone, target=target)


def install(params: Any, model: Model) -> Kernels:
    """Set the callback in `params`, a `llama_context_params` whose thread counts are final."""
    if model.on_gpu:
        return Kernels("llama.cpp (the model is on a GPU)")
    if reason := _mismatch(simd.chosen_target()):
        logger.warning("using llama.cpp's kernels: %s", reason)
        return Kernels(f"llama.cpp ({reason})")
    hook = _raced_hook(model.path, max(params.n_threads, params.n_threads_batch))
    params.cb_eval = ctypes.cast(hook.callback, api.ggml_backend_sched_eval_callback)
    params.cb_eval_user_data = hook.user_data
    params.op_offload = params.offload_kqv = False
    return Kernels(hook.name, hook)


def hook_for(path: Path, threads: int) -> GraphHook | None:
    """For a caller that shows it each node of a graph itself."""
    return None if _mismatch(simd.chosen_target()) else _raced_hook(path, threads)


def _raced_hook(path: Path, threads: int) -> GraphHook:
    hook = new_hook(threads)
    for product in _main_products(path, hook) if _needs_race(hook) else ():
        for times, one_token in zip(_result(product, hook.name, threads), (True, False), strict=True):
            if times.is_lost:
                hook.leave(product.kind, experts=product.experts, one_token=one_token)
    return hook


def replaces_repacking(path: Path, threads: int) -> bool:
    """Whether this model runs faster with its weights as stored, which is how our kernels read them.

    llama.cpp copies some formats into a layout of its own at load, for all of a model or for none of it.
    """
    if _mismatch(simd.chosen_target()) or not (hook := new_hook(threads=1)).multiplies:
        return False
    if not _needs_race(hook):  # There we have a kernel for every format that llama.cpp repacks.
        return True
    shares = _main_products(path, hook)
    if sum(shares.values()) < 0.5:
        return False
    results = {product: _result(product, hook.name, threads) for product in shares}
    return not kernel_race.repacking_wins(results, shares)


def coverage(path: Path) -> str:
    """Which of this file's weight formats we have kernels for, on this processor."""
    if reason := _mismatch(simd.chosen_target()):
        return f"llama.cpp ({reason})"
    hook, sizes = new_hook(threads=1), Counter[int]()
    for tensor in ggml.stored_tensors(path):
        sizes[tensor.kind] += tensor.size
    return ", ".join(
        f"{hook.name if hook.has_kernel(kind) else 'llama.cpp'} for {_type_name(kind)} ({share:.0%})"
        for kind, size in sizes.most_common()
        if (share := size / sizes.total()) >= _LEAST_RACED_SHARE
    )


def _type_name(kind: int) -> str:
    return str(ggml.function("type_name")(kind).decode().upper())


@functools.cache
def _mismatch(target: str) -> str | None:
    try:
        return kernel_check.mismatch(new_hook(threads=1, target=target))
    except AttributeError:
        return "this build does not export ggml's functions"


def _needs_race(hook: GraphHook) -> bool:
    """Where both sides have only AVX2 the outcome is known, and a busy machine could only get it wrong."""
    is_known = simd.runnable_targets()[0] == "avx2" and not ggml.function("cpu_has_avx512")()
    return hook.multiplies and not is_known


def _main_products(path: Path, hook: GraphHook) -> dict[Product, float]:
    """Those that we have kernels for, with their shares of the file's weights."""
    sizes = Counter[Product]()
    for tensor in ggml.stored_tensors(path):
        sizes[Product(tensor.kind, "_exps" in tensor.name)] += tensor.size
    shares = {
        product: size / sizes.total() for product, size in sizes.items() if hook.has_kernel(product.kind)
    }
    return {product: share for product, share in shares.items() if share >= _LEAST_RACED_SHARE}


@functools.cache
def _result(product: Product, target: str, threads: int) -> Result:
    """Kept on disk for this processor, this build of llama.cpp and this build of our kernels."""
    builds = (processor_name(), api.llama_version(), api.llama_print_system_info())
    identity = xxhash.xxh3_64_hexdigest(repr(builds).encode() + Path(simd.__file__).read_bytes())
    name = f"{target}-{threads}-threads-{_type_name(product.kind)}{'-experts' * product.experts}.json"
    run = functools.partial(kernel_race.race, product, new_hook(threads, target=target), threads)
    return kernel_race.remembered(cache_root() / "kernels" / identity / name, run)
