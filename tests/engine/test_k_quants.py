"""Q4_K_M, the default format, through `Runtime`. Its blocks need rows that are multiples of 256."""

import shutil

import gguf
import pytest
from gguf import GGMLQuantizationType as Type

from apollia_core import Runtime
from apollia_core.libllama import kernels
from apollia_core.libllama.quantize import quantize
from tests.engine import random_models
from tests.engine.random_models import ask, letters
from tests.engine.test_architectures import logits  # noqa: F401

pytestmark = pytest.mark.anyio
TOLERANCE = 0.5  # Logits spread over about 15. Both sides round activations to 8 bits, each in its own way.
LAYER = {
    "ffn_norm": (256,),
    "ffn_down": (256, 768),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (768, 256)),
    **dict.fromkeys(("attn_q", "attn_output"), (256, 256)),
    **dict.fromkeys(("attn_k", "attn_v"), (128, 256)),
}
OPERATIONS = 2 * (7 + 1)  # Each layer has seven matrix products, and attention.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k-quants")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random_models, "WIDTH", 256)
        patch.setitem(random_models.ARCHITECTURES, "llama", ([LAYER] * 2, {"feed_forward_length": 768}))
        quantize(random_models.write_model(folder / "f32.gguf", "llama"), folder / "q4.gguf", "Q4_K_M")
    matrices = [tensor for tensor in gguf.GGUFReader(folder / "q4.gguf").tensors if len(tensor.shape) == 2]
    assert {tensor.tensor_type for tensor in matrices} == {Type.Q4_K, Type.Q6_K}
    return folder / "q4.gguf"


async def generate(model, streams, threads=1):
    async with Runtime(model, threads=threads, gpu_layers=0) as runtime:
        asked = [ask("s", letters(n, 30 + 40 * n)) for n in range(streams)]
        await runtime.llm.complete_many(asked, max_tokens=12, temperature=0)


@pytest.mark.parametrize(("streams", "threads"), [(1, 1), (5, 2)])
async def test_the_logits_are_those_of_llama_cpps_kernels(model, logits, streams, threads):  # noqa: F811
    await generate(model, streams, threads)
    assert logits.error(model) < TOLERANCE


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K], ids=lambda kind: kind.name)
async def test_that_fails_when_a_part_of_one_matrix_is_misread(model, logits, tmp_path, kind):  # noqa: F811
    tensors = gguf.GGUFReader(altered := shutil.copy(model, tmp_path), "r+").tensors
    matrix = next(t for t in tensors if t.tensor_type == kind and t.name.endswith("ffn_down.weight"))
    matrix.data[:, 16:32] = 0
    matrix.data.flush()
    await generate(altered, streams=1)
    assert logits.error(model) > TOLERANCE


@pytest.mark.parametrize("repacked", [False, True], ids=["as loaded", "not once llama.cpp has repacked them"])
async def test_our_kernels_run_the_layers(model, monkeypatch, repacked):
    if not kernels.new_hook(threads=1).multiplies:
        pytest.skip("llama.cpp multiplies on this processor")
    monkeypatch.setattr(kernels, "_needs_race", lambda hook: False)
    installed, install = [], kernels.install
    monkeypatch.setattr(kernels, "install", lambda *given: installed.append(install(*given)) or installed[-1])
    if repacked:
        monkeypatch.setattr(kernels, "replaces_repacking", lambda *_: False)
    async with Runtime(model, threads=1, gpu_layers=0) as runtime:
        await runtime.llm.complete(ask("s", "u"), max_tokens=1)
        before = installed[-1].hook.adopted
        await runtime.llm.complete(ask("t", letters(0, 50)), max_tokens=1)
    assert (installed[-1].hook.adopted - before >= OPERATIONS) != repacked
