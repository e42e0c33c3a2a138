"""Each operation, on each target, against exact arithmetic and against llama.cpp."""

import itertools
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from numpy.linalg import norm

from apollia_core.libllama import ggml, kernels
from tests.libllama import targets
from tests.libllama.targets import EMULATED, NATIVE, Attention, Product, in_llama_cpp

FORMATS = "F16 BF16 Q8_0 Q5_0 Q4_0 IQ4_NL MXFP4 IQ4_XS Q6_K Q5_K Q4_K Q3_K Q2_K".split()  # noqa: SIM905

each_format = pytest.mark.parametrize("kind", [Type[name] for name in FORMATS], ids=FORMATS)
multiplies = pytest.mark.skipif(
    not kernels.new_hook(1).multiplies, reason="llama.cpp's products serve this CPU"
)


@pytest.fixture(scope="module", params=[*NATIVE, *EMULATED])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def attend(target, tmp_path_factory):
    if target in NATIVE:
        return targets.in_this_process(target)
    return targets.in_driver(target, tmp_path_factory.mktemp(target))


@pytest.fixture
def multiply(target, attend):
    if target in NATIVE and not kernels.new_hook(1, target=target).multiplies:
        pytest.skip("it leaves matrix products to llama.cpp")
    return attend


def as_mask(visible):
    return np.where(visible, 0, -np.inf).astype(np.float16)


def visibility(kind, rng, rows, cells):
    columns = np.arange(cells)
    if kind == "causal":
        return columns <= np.arange(cells - rows, cells)[:, None].clip(0)
    if kind == "shared":  # Two prefixes, then interleaved cells of each row's own.
        row = np.arange(rows)[:, None]
        return np.where(columns < cells // 2, (columns < cells // 4) == (row % 2 == 0), columns % rows == row)
    return (rng.random((rows, cells)) < 0.2) | (columns == 3)


def assert_closer_than_the_cache_is(attention, ours):
    """Rounding to f16 has moved each key and value by up to half its last bit. We may add as much again."""
    rng, exact = np.random.default_rng(0), attention.exact()
    k, v = (x + np.spacing(x).astype(float) * rng.uniform(-0.5, 0.5, x.shape) for x in attention[1:3])
    assert norm(ours - exact) <= norm(attention._replace(k=k, v=v).exact() - exact)
    np.testing.assert_allclose(ours, exact, atol=0.01)


@pytest.mark.parametrize(("rows", "key_size", "value_size"), [(1, 64, 64), (9, 96, 32), (2, 512, 512)])
def test_attention_reads_an_8_bit_cache(attend, rows, key_size, value_size):
    rng = np.random.default_rng(rows)
    q = rng.normal(size=(6, rows, key_size)).astype(np.float32)
    k, v = (ggml.quantise(rng.normal(size=(2, 75, size)), Type.Q8_0) for size in (key_size, value_size))
    attention = Attention(q, k, v, as_mask(visibility("causal", rng, rows, 75)))
    np.testing.assert_allclose(attend(attention, 2), attention.exact(), atol=3e-4)
    np.testing.assert_allclose(in_llama_cpp(attention), attention.exact(), atol=0.02)


@pytest.mark.parametrize("case", ["long tail", "large keys", "flat", "tiny", "zero"])
def test_attention_in_integers_loses_nothing_at_the_extremes(attend, case):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape) for shape in [(4, 4, 64), (1, 512, 64), (1, 512, 64)])
    if case == "long tail":  # The first cell takes nearly all the weight and has no value, as in real models.
        q[..., 0], k[..., 0], k[:, 0, 0], v[:, 0] = 8, 0, 12, 0
        v[:, 1:] += 1
    elif case == "large keys":  # Some models have a bias of hundreds in a dimension that the query ignores.
        q[..., 0], k[..., 0], q[..., 1], k[..., 1] = 0, 2000, 500, 0
    elif case == "flat":  # Every sum at its largest.
        q[:], k[:], v[:] = 1, (3.49 / 8 / np.log2(np.e)), 60_000 - 1000 * rng.random(v.shape)
    else:
        k, v = (x * (case == "tiny") * 1e-5 for x in (k, v))
    mask = as_mask(np.ones((4, 512)))
    attention = Attention(q.astype(np.float32), k.astype(np.float16), v.astype(np.float16), mask)
    allowed = (
        0.1 if case == "long tail" else 4e-4
    )  # Only the first cell's own tile may lose its small weights.
    assert norm(attend(attention, 1) - attention.exact()) <= allowed * norm(attention.exact())


@pytest.mark.parametrize(("key_size", "value_size"), [(32, 32), (64, 64), (96, 96), (192, 128), (512, 512)])
@pytest.mark.parametrize("kind", ["causal", "shared", "random"])
def test_attention_matches_llama_cpp_and_exact_arithmetic(attend, target, key_size, value_size, kind):
    rng = np.random.default_rng(key_size)
    counts = [1, 2, 3, 8, 31, 64, 65, 150] if target in NATIVE else [1, 2, 3, 8] if key_size > 32 else [5, 65]
    for rows, group, threads in zip(counts, itertools.cycle([1, 3, 4, 7, 2]), itertools.cycle([2, 1, 3])):
        cells = int(rng.integers(160, 300) if target in NATIVE else rng.integers(70, 100))
        q = (rng.normal(size=(3 * group, rows, key_size)) * rng.choice([1, 8])).astype(np.float16)
        k, v = (rng.normal(size=(3, cells, size)).astype(np.float16) for size in (key_size, value_size))
        sinks = rng.normal(3, 8, 3 * group).astype(np.float32) if rows % 2 else None
        attention = Attention(q.astype(np.float32), k, v, as_mask(visibility(kind, rng, rows, cells)), sinks)
        ours = attend(attention, threads)
        assert_closer_than_the_cache_is(attention, ours)
        np.testing.assert_allclose(ours, in_llama_cpp(attention), atol=0.03)  # It sums values in f16.


@pytest.mark.parametrize("native", NATIVE)
def test_attention_stays_in_floats_for_f16_weights_whose_products_round_so_little(native):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 40, 64)).astype(dtype) for dtype in ("f4", "f2", "f2"))
    attention = Attention(q, k, v, as_mask(np.ones((40, 40))))
    ours = targets.in_this_process(native, Type.F16)(attention, 1)
    assert norm(ours - attention.exact()) < 1e-5 * norm(ours)


@pytest.mark.parametrize("native", NATIVE)
def test_attention_follows_each_slices_cell_list_and_reads_no_other_cell(native):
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
        theirs, hook = graph.compute(node, 1), kernels.new_hook(2, target=native)
        hook.visit(node)
        assert hook.adopted == 1
        np.testing.assert_allclose(graph.compute(node, 2), theirs, atol=0.01, equal_nan=False)


@pytest.mark.parametrize("native", NATIVE)
def test_attention_with_no_mask_sees_every_key(native):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(4, 150, 64)).astype(np.float32)
    k, v = rng.normal(size=(2, 4, 150, 64)).astype(np.float16)
    with ggml.Graph() as graph:
        node = graph.node("flash_attn_ext_rows", *map(graph.tensor, (q, k, v)), None, None, 0.125, 0.0, 0.0)
        theirs, hook = graph.compute(node, 1), kernels.new_hook(2, target=native)
        hook.visit(node)
        assert hook.adopted == 1
        np.testing.assert_allclose(graph.compute(node, 2), theirs, atol=0.01, equal_nan=False)


@pytest.mark.parametrize(
    ("size", "dtype", "max_bias", "soft_cap"),
    [(80, "f2", 0, 0), (544, "f2", 0, 0), (64, "f4", 0, 0), (64, "f2", 8, 0), (64, "f2", 0, 30)],
)
def test_unsupported_attention_is_left_to_llama_cpp(size, dtype, max_bias, soft_cap):
    keys, hook = np.ones((1, 8, size), dtype), kernels.new_hook(1)
    with ggml.Graph() as graph:
        inputs = map(graph.tensor, (np.ones((1, 2, size), np.float32), keys, keys, as_mask(np.ones((2, 8)))))
        hook.visit(graph.node("flash_attn_ext_rows", *inputs, None, 1.0, max_bias, soft_cap))
    assert kernels.Kernels("", hook).shares() == (0, {"an unsupported kind of attention": 1})


def random_product(kind, rng, tokens, *, experts=1, inputs=1, extreme=False):
    block = max(gguf.GGML_QUANT_SIZES[kind][0], 32)
    depth, rows = block * int(rng.integers(1, 800 // block)), 16 * int(rng.integers(4, 9))
    weights = rng.normal(size=(experts, rows, depth)).astype(np.float32)
    values = rng.normal(size=(tokens, inputs, depth)).astype(np.float32)
    if extreme:  # Every product at its largest, to overflow any sum that can.
        weights[:], values[:] = np.sign(weights[..., :1]), -1
        weights[..., ::16] *= -0.99
    else:
        weights *= rng.uniform(0.1, 1, depth // 16).repeat(16).astype(np.float32)  # Each step is different.
        values[0, 0, 0] = 500  # Real activations have such outliers.
        values[1:2] = 0
    return Product(kind, ggml.quantise(weights, kind), values)


def assert_as_close_as_llama_cpp(product, ours):
    """Each token alone, so that the outlier's error hides no other. The slack is for ties in rounding."""
    slack = 1.3 if product.kind == Type.IQ4_XS else 1.1  # Its inputs get finer scales, so other errors.
    floor = 2**-11 if product.kind == Type.BF16 else 5e-5  # Theirs is exact if an input is a bf16.
    results = (ours, in_llama_cpp(product), product.exact())
    for mine, theirs, exact in zip(*(x.reshape(len(product.inputs), -1) for x in results), strict=True):
        assert norm(mine - exact) <= slack * norm(theirs - exact) + floor * norm(exact)


@each_format
def test_a_product_is_as_close_to_float_as_llama_cpps(multiply, target, kind):
    for tokens in [*range(1, 14), 79, 80, 81, 161, 317] if target in NATIVE else [1, 2, 3, 8, 11, 125]:
        product = random_product(kind, np.random.default_rng(tokens), tokens)
        assert_as_close_as_llama_cpp(product, multiply(product, 1 + tokens % 3))


@each_format
def test_no_sum_overflows(multiply, kind):
    for tokens in (1, 7):
        product = random_product(kind, np.random.default_rng(tokens), tokens, extreme=True)
        np.testing.assert_allclose(multiply(product, 1), product.exact(), rtol=1e-4)


@each_format
def test_each_token_is_multiplied_by_the_experts_that_it_chose(multiply, target, kind):
    for tokens, inputs in [(1, 1), (9, 3), (100 if target in NATIVE else 5, 1)]:
        rng = np.random.default_rng(tokens)
        choices = np.stack([rng.permutation(5)[:3] for _ in range(tokens)]).astype(np.int32)
        choices[:, 0] = np.where(choices[:, 0] == 2, -1, 5)  # One expert is crowded, and one slot is empty.
        product = random_product(kind, rng, tokens, experts=7, inputs=inputs)._replace(choices=choices)
        assert_as_close_as_llama_cpp(product, multiply(product, 3))


@multiplies
def test_these_are_all_the_formats():
    assert {kind.name for kind in Type if kernels.new_hook(1).has_kernel(kind)} == set(FORMATS)


@multiplies
@pytest.mark.parametrize("tokens", [1, 20, 200])
def test_any_number_of_threads_gives_the_same_bits_again_and_again(tokens):
    rng = np.random.default_rng(0)
    stored = ggml.quantise(rng.normal(size=(1, 624, 256)).astype(np.float32), Type.Q4_K)
    product = Product(Type.Q4_K, stored, rng.normal(size=(tokens, 1, 256)).astype(np.float32))
    with ggml.Graph() as graph:
        hook = kernels.new_hook(32)
        hook.visit(node := product.node(graph))
        results = [graph.compute(node, threads) for threads in (1, 32, 8, 3, 32, 33)]
    assert_as_close_as_llama_cpp(product, results[0])
    assert len({result.tobytes() for result in results}) == 1


@multiplies
@pytest.mark.parametrize(("sequences", "tokens"), [(5, 1), (3, 7)])
def test_a_product_takes_a_plane_for_each_sequence(sequences, tokens):
    rng, hook = np.random.default_rng(0), kernels.new_hook(2)
    weights, inputs = (rng.normal(size=s).astype(np.float32) for s in [(32, 64), (sequences, tokens, 64)])
    with ggml.Graph() as graph:
        stored = graph.weights(ggml.quantise(weights, Type.Q8_0), Type.Q8_0, 64)
        hook.visit(node := graph.node("mul_mat", stored, graph.tensor(inputs)))
        assert hook.adopted == 1
        np.testing.assert_allclose(graph.compute(node, 2), (inputs @ weights.T).ravel(), atol=0.3)


@multiplies
@pytest.mark.parametrize(
    ("size", "gains", "times", "fused"),
    [(96, 1, "mul_inplace", 1), (96, 1, "mul", 0), (80, 1, "mul_inplace", 0), (96, 5, "mul_inplace", 0)],
    ids=["as in a model", "the norm is read again", "odd size", "gains for each row"],
)
def test_a_norm_is_joined_with_its_gains_only_where_that_changes_nothing(size, gains, times, fused):
    rng, hook = np.random.default_rng(0), kernels.new_hook(2)
    rows, factors = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 5, size), (gains, size)])
    with ggml.Graph() as graph:
        hook.visit(first := graph.node("rms_norm", graph.tensor(rows), 0.5))
        hook.visit(node := graph.node(times, first, graph.tensor(factors)))
        exact = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 0.5) * factors
        np.testing.assert_allclose(graph.compute(node, 2), exact.ravel(), rtol=1e-5)
    assert hook.fused == fused


@pytest.mark.skipif("avx2" not in NATIVE, reason="it compiles for AVX2")
def test_each_header_brings_what_it_needs():
    headers = [
        path for folder in ("formats", "ops") for path in (targets.CSRC / "engine" / folder).glob("*.h")
    ]
    flags = ["-fsyntax-only", "-xc", "-w", "-mavx2", "-mfma", "-mf16c", '-DSIMD="avx2.h"']
    subprocess.run(["cc", *flags, *headers], check=True)
