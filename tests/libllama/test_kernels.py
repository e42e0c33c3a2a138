import ctypes
import itertools

import gguf
import numpy as np
import pytest

from apollia_core.libllama import ggml, kernels
from apollia_core.libllama.library import api
from apollia_core.libllama.model import Model


def visibility(kind, rng, rows, cells):
    columns = np.arange(cells)
    if kind == "causal":
        return columns <= np.arange(cells - rows, cells)[:, None].clip(0)
    if kind == "shared":  # Two prefixes, then interleaved cells of each row's own.
        row = np.arange(rows)[:, None]
        return np.where(columns < cells // 2, (columns < cells // 4) == (row % 2 == 0), columns % rows == row)
    return (rng.random((rows, cells)) < 0.2) | (columns == 3)


def exact_attention(q, k, v, visible, scale):
    group = len(q) // len(k)
    scores = q.astype(float) @ np.repeat(k, group, 0).astype(float).transpose(0, 2, 1) * scale
    weights = np.exp(
        np.where(visible, scores, -np.inf) - np.where(visible, scores, -np.inf).max(-1)[..., None]
    )
    return ((weights / weights.sum(-1)[..., None]) @ np.repeat(v, group, 0).astype(float)).transpose(1, 0, 2)


def both_results(graph, node, threads, *, portable=False):
    theirs = graph.compute(node, 1)
    hook = kernels.new_hook(threads, portable=portable)
    hook.visit(node)
    # Fewer threads than planned for is what OpenMP may grant.
    return graph.compute(node, min(threads, 2)), theirs, hook.adopted


def as_mask(visible):
    return np.where(visible, 0, -np.inf).astype(np.float16)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("key_size", "value_size"), [(32, 32), (64, 64), (96, 96), (192, 128), (256, 256)])
@pytest.mark.parametrize("kind", ["causal", "shared", "random"])
def test_attention_matches_llama_cpp_and_exact_arithmetic(portable, key_size, value_size, kind):
    rng = np.random.default_rng(key_size)
    shapes = zip([1, 2, 3, 8, 31, 64, 65, 150], itertools.cycle([1, 3, 4, 7, 2]), itertools.cycle([2, 1, 3]))
    for rows, group, threads in shapes:
        cells = int(rng.integers(160, 300))
        q = (rng.normal(size=(3 * group, rows, key_size)) * rng.choice([1, 8])).astype(np.float16)
        k, v = (rng.normal(size=(3, cells, size)).astype(np.float16) for size in (key_size, value_size))
        visible, scale = visibility(kind, rng, rows, cells), key_size**-0.5
        with ggml.Graph(32 << 20) as graph:
            inputs = map(graph.tensor, (q.astype(np.float32), k, v, as_mask(visible)))
            node = graph.node("flash_attn_ext_rows", *inputs, None, scale, 0.0, 0.0)
            ours, theirs, adopted = both_results(graph, node, threads, portable=portable)
        assert adopted == 1
        np.testing.assert_allclose(ours, exact_attention(q, k, v, visible, scale).ravel(), atol=2e-4)
        np.testing.assert_allclose(ours, theirs, atol=0.03)  # llama.cpp sums values in f16.


@pytest.mark.parametrize("portable", [False, True])
def test_attention_follows_each_slices_cell_list_and_reads_no_other_cell(portable):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(30, 4, 3, 64)).astype(np.float32)
    k, v = rng.normal(size=(2, 2, 200, 64)).astype(np.float16)
    k[:, 150:] = v[:, 150:] = np.nan
    cells = np.stack([rng.permutation(150)[:70] for _ in range(30)]).astype(np.int32)
    cells[:, 60:] = -1
    visible = (rng.random((30, 1, 3, 70)) < 0.7) & (cells >= 0)[:, None, None]
    with ggml.Graph() as graph:
        inputs = map(graph.tensor, (q, k, v, as_mask(visible), cells))
        node = graph.node("flash_attn_ext_rows", *inputs, 0.125, 0.0, 0.0)
        ours, theirs, adopted = both_results(graph, node, 2, portable=portable)
    assert adopted == 1
    np.testing.assert_allclose(ours, theirs, atol=0.01, equal_nan=False)


@pytest.mark.parametrize(
    ("size", "dtype", "max_bias", "soft_cap"),
    [(80, np.float16, 0, 0), (64, np.float32, 0, 0), (64, np.float16, 8, 0), (64, np.float16, 0, 30)],
)
def test_unsupported_attention_is_left_to_llama_cpp(size, dtype, max_bias, soft_cap):
    keys = np.ones((1, 8, size), dtype)
    with ggml.Graph() as graph:
        inputs = map(graph.tensor, (np.ones((1, 2, size), np.float32), keys, keys, as_mask(np.ones((2, 8)))))
        node = graph.node("flash_attn_ext_rows", *inputs, None, 1.0, max_bias, soft_cap)
        assert both_results(graph, node, 1)[2] == 0


@pytest.mark.skipif(not kernels.new_hook(1).multiplies, reason="llama.cpp's product serves this CPU")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("extreme", [False, True])
def test_matmul_is_as_close_to_float_as_llama_cpp(kind, extreme):
    kind = gguf.GGMLQuantizationType[kind]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for columns in [*range(1, 10), 79, 80, 81, 161, 317]:
        rng = np.random.default_rng(columns)
        depth, rows = block * int(rng.integers(1, 1300 // block)), 16 * int(rng.integers(1, 8))
        weights, inputs = (rng.normal(size=(count, depth)).astype(np.float32) for count in (rows, columns))
        if extreme:  # Every product at its largest, to overflow any sum that can.
            weights[:], inputs[:] = np.sign(weights[:, :1]), -1
            weights[:, ::16] *= -0.99
        else:
            inputs[0, 0] = 500  # Real activations have such outliers.
            inputs[1:2] = 0
        with ggml.Graph() as graph:
            tensor = graph.quantised(weights, kind)
            stored = ctypes.string_at(ggml.function("get_data")(tensor), rows * depth // block * block_bytes)
            node = graph.node("mul_mat", tensor, graph.tensor(inputs))
            ours, theirs, adopted = both_results(graph, node, 1 + columns % 3)
        weights = gguf.dequantize(np.frombuffer(stored, np.uint8).reshape(rows, -1), kind)
        exact = (inputs.astype(float) @ weights.T).ravel()
        assert adopted == 1
        norm = np.linalg.norm
        assert norm(ours - exact) < 1.01 * norm(theirs - exact) + 1e-5 * norm(exact)


@pytest.mark.skipif(not kernels.new_hook(1).multiplies, reason="llama.cpp's product serves this CPU")
@pytest.mark.parametrize(("sequences", "tokens"), [(5, 1), (3, 7)])
def test_matmul_takes_a_plane_for_each_sequence(sequences, tokens):
    rng = np.random.default_rng(0)
    weights, inputs = (rng.normal(size=s).astype(np.float32) for s in [(32, 64), (sequences, tokens, 64)])
    with ggml.Graph() as graph:
        node = graph.node(
            "mul_mat", graph.quantised(weights, gguf.GGMLQuantizationType.Q8_0), graph.tensor(inputs)
        )
        ours, _, adopted = both_results(graph, node, 2)
    assert adopted == 1
    np.testing.assert_allclose(ours, (inputs @ weights.T).ravel(), atol=0.3)


@pytest.mark.parametrize(
    ("broken", "value", "reason"),
    [
        ("op_numbers", lambda: {"FLASH_ATTN_EXT": -1, "MUL_MAT": -1, "CUSTOM": 1}, "layout"),
    ],
)
def test_a_mismatch_at_load_keeps_llama_cpps_kernels(chat_model, monkeypatch, broken, value, reason):
    monkeypatch.setattr(ggml, broken, value)
    monkeypatch.setattr(kernels, "_mismatch", kernels._mismatch.__wrapped__)
    params, model = api.llama_context_default_params(), Model(chat_model, gpu_layers=0, vocab_only=True)
    assert reason in kernels.install(params, model).description
    assert not params.cb_eval
    model.close()
