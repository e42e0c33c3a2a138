"""When our kernels are used, and what `stats()` says about it."""

import functools
import itertools

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from apollia_core import Optimisations, Runtime
from apollia_core.bench.workloads.divergence import divergences
from apollia_core.libllama import ggml, kernel_check, kernel_race, kernels, simd
from apollia_core.libllama.kernel_race import Product, Result, Times
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model

pytestmark = pytest.mark.anyio
multiplies = pytest.mark.skipif(
    not kernels.new_hook(1).multiplies, reason="llama.cpp's products serve this CPU"
)

WON, LOST = Times(1.0, 2.0, None), Times(2.0, 1.0, None)


@pytest.fixture
def race_ends_in(monkeypatch, tmp_path):
    """Makes this CPU one that needs a race. Gives the products that were raced."""

    def fix(result):
        raced = []
        monkeypatch.setattr(kernel_race, "race", lambda product, *_: raced.append(product) or result)
        return raced

    monkeypatch.setattr(kernels, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(kernels, "_needs_race", lambda hook: True)
    monkeypatch.setattr(kernels, "_result", kernels._result.__wrapped__)
    return fix


async def stats_after_a_reply(model, **settings):
    async with Runtime(model, threads=1, gpu_layers=0, **settings) as runtime:
        await runtime.llm.complete(
            [{"role": "user", "content": "Count to ten."}], max_tokens=4, temperature=0
        )
        return runtime.stats()


@pytest.mark.parametrize("target", simd.runnable_targets())
def test_every_target_of_this_cpu_passes_the_check(target):
    assert kernel_check.mismatch(kernels.new_hook(1, target=target)) is None


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        ("custom", "layout has changed"),
        ("attention", "attention kernel did not recognise"),
        pytest.param("dense", "F16 kernel did not recognise", marks=multiplies),
        pytest.param("experts", "F16 kernel did not recognise", marks=multiplies),
    ],
)
def test_a_mismatch_at_load_keeps_llama_cpps_kernels(chat_model, monkeypatch, operation, reason):
    monkeypatch.setattr(ggml, "op_numbers", functools.partial(dict, ggml.op_numbers() | {operation: -1}))
    monkeypatch.setattr(kernels, "_mismatch", kernels._mismatch.__wrapped__)
    params, model = api.llama_context_default_params(), Model(chat_model, gpu_layers=0, vocab_only=True)
    assert reason in kernels.install(params, model).description
    assert not params.cb_eval
    assert not kernels.replaces_repacking(chat_model, 1)
    model.close()


@pytest.mark.parametrize("error", [0.05, np.nan])
def test_a_wrong_result_fails_the_check(monkeypatch, error):
    hook, compute = kernels.new_hook(1), ggml.Graph.compute
    monkeypatch.setattr(
        ggml.Graph, "compute", lambda *a, **k: compute(*a, **k) * (1 + error if hook.adopted else 1)
    )
    assert "failed its check" in kernel_check.mismatch(hook)


@multiplies
def test_work_is_counted_by_reason_each_time_a_graph_runs():
    hook, values = kernels.new_hook(1), np.ones((48, 32), np.float32)
    with ggml.Graph() as graph:
        for kind, rows in [(Type.Q8_0, 16), (Type.Q4_1, 48), (Type.Q8_0, 16), (Type.Q4_0, 20)]:
            weights = graph.weights(ggml.quantise(values[:rows], kind), kind, 32)
            node = graph.node("mul_mat", weights, graph.tensor(values))
            hook.visit(node)
            hook.visit(node)
    left = {"no kernel for Q4_1 weights": 0.48, "Q4_0 products of an unsupported shape": 0.2}
    assert kernels.Kernels("", hook).shares() == (0.32, left)


@multiplies
async def test_stats_give_our_share_of_the_arithmetic(chat_model, race_ends_in):
    race_ends_in(Result(WON, WON))
    stats = await stats_after_a_reply(chat_model)
    assert (stats.kernels, stats.kernel_share, stats.kernel_fallbacks) == (simd.chosen_target(), 1, {})


@multiplies
async def test_a_lost_race_leaves_only_those_products_to_llama_cpp(chat_model, race_ends_in):
    shares = []
    for token, prompt in [(LOST, WON), (LOST, LOST)]:
        race_ends_in(Result(token, prompt))
        for file in kernels.cache_root().rglob("*.json"):
            file.unlink()
        stats = await stats_after_a_reply(chat_model)
        assert list(stats.kernel_fallbacks) == ["llama.cpp's Q8_0 kernel is faster on this CPU"]
        shares.append(stats.kernel_share)
    assert 0 < shares[1] < 0.3 < 0.5 < shares[0] < 1


async def test_one_switch_turns_off_the_kernels_of_chat_and_of_embedding(
    chat_model, embedding_model, monkeypatch
):
    monkeypatch.delattr(kernels, "new_hook")
    off = Optimisations(kernels=False)
    stats = await stats_after_a_reply(chat_model, optimisations=off)
    assert (stats.kernel_share, stats.kernel_fallbacks) == (0, {"llama.cpp (chosen)": 1})
    async with Runtime(embedding_model=embedding_model, threads=1, optimisations=off) as runtime:
        assert len(await runtime.llm.embed_many(["a door"])) == 1


@multiplies
def test_a_race_is_run_once_for_each_thread_count_and_again_if_its_file_is_damaged(chat_model, race_ends_in):
    raced = race_ends_in(Result(WON, WON))
    for threads in (1, 1, 2):
        assert kernels.replaces_repacking(chat_model, threads)
    assert raced == [Product(Type.Q8_0, experts=False)] * 2
    (file,) = kernels.cache_root().rglob("*-1-threads-*")
    good = file.read_text()
    for damage in ("", "[]", "{}", good.replace("1.0", '"x"'), good.replace("1.0", "0")):
        file.write_text(damage)
        assert kernels.replaces_repacking(chat_model, 1)
        assert file.read_text() == good


def test_a_race_on_a_busy_machine_keeps_our_kernels_and_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_race, "_interruptions", itertools.count().__next__)
    result = kernel_race.remembered(tmp_path / "race.json", lambda: kernel_race.best_seconds([list, dict]))
    assert not any(times.is_lost for times in result)
    assert not kernel_race.repacking_wins({"product": result}, {"product": 1})
    assert not list(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_costs_only_the_race(tmp_path):
    (tmp_path / "file").touch()
    assert kernel_race.remembered(tmp_path / "file" / "race.json", lambda: Result(WON, LOST)) == (WON, LOST)


@pytest.mark.parametrize(
    ("token", "prompt", "share", "wins"),
    [(0.5, 0.5, 0.9, True), (0.5, 0.5, 0.1, False), (0.95, 0.95, 1, False), (0.7, 2, 1, False)],
)
def test_repacking_must_be_clearly_faster_over_the_whole_model(token, prompt, share, wins):
    repackable, other = Product(Type.Q4_K, False), Product(Type.Q6_K, False)
    results = {repackable: Result(Times(1, 3, token), Times(1, 3, prompt)), other: Result(WON, WON)}
    assert kernel_race.repacking_wins(results, {repackable: share, other: 1 - share}) == wins


@multiplies
@pytest.mark.parametrize("experts", [False, True])
def test_a_real_race_times_our_kernel_and_both_of_llama_cpps(experts, monkeypatch):
    monkeypatch.setattr(kernel_race, "_interruptions", lambda: 0)
    result = kernel_race.race(Product(Type.Q4_0, experts), hook := kernels.new_hook(1), threads=1)
    assert hook.adopted == 2
    assert all(min(times) > 0 for times in result)


@multiplies
def test_repacked_weights_give_the_same_product_and_are_left_to_llama_cpp():
    rng, hook = np.random.default_rng(0), kernels.new_hook(1)
    weights, inputs = (rng.normal(size=(count, 256)).astype(np.float32) for count in (64, 5))
    with ggml.Graph() as graph:
        use = functools.partial(kernel_race._product, graph, [graph.tensor(inputs)])
        hook.visit(node := graph.repacked(stored := ggml.quantise(weights, Type.Q4_0), Type.Q4_0, 256, use))
        exact = (inputs @ gguf.dequantize(stored, Type.Q4_0).T).ravel()
        assert np.linalg.norm(graph.compute(node, 1) - exact) < 0.01 * np.linalg.norm(exact)
    assert kernels.Kernels("", hook).shares() == (0, {"llama.cpp repacked the Q4_0 weights": 1})


def test_a_variable_chooses_among_the_targets_that_this_cpu_runs(monkeypatch):
    for name in simd.runnable_targets():
        monkeypatch.setenv("APOLLIA_VECTOR_KERNELS", name)
        assert kernels.new_hook(1).name == name
    monkeypatch.setenv("APOLLIA_VECTOR_KERNELS", "other")
    assert kernels.new_hook(1).name == simd.runnable_targets()[0]


async def test_a_disk_cache_written_with_one_instruction_set_opens_with_another(
    chat_model, tmp_path, monkeypatch
):
    messages, cached = [{"role": "user", "content": "Count to ten. " * 100}], []
    monkeypatch.setattr(kernels, "_needs_race", lambda hook: False)
    for name in ("avx2", simd.runnable_targets()[0]):
        monkeypatch.setenv("APOLLIA_VECTOR_KERNELS", name)
        async with Runtime(chat_model, threads=1, gpu_layers=0, prefix_cache_dir=tmp_path) as runtime:
            cached.append((await runtime.llm.complete(messages, max_tokens=1)).usage.cached_tokens)
    assert cached[0] == 0 < cached[1]


def test_on_real_weights_we_are_no_further_from_f32_arithmetic_than_llama_cpp(chat_model, monkeypatch):
    """Both round the same inputs to 8 bits, and which does so the better on a short text is chance."""
    monkeypatch.setattr(kernels, "_needs_race", lambda hook: False)
    ours, theirs = divergences(chat_model, threads=1, passages=4)
    assert 0 < ours < 1.2 * theirs
