"""The cache's size, and the fit to GPUs. These GPUs are reported sizes; llama.cpp reports the model's."""

from contextlib import closing
from dataclasses import replace

import pytest

from apollia_core import Runtime
from apollia_core.engine import sizes
from apollia_core.engine.sizes import GPU_MARGIN, Sizes, fit_to_gpus, footprint, wanted_sizes
from apollia_core.libllama.devices import Footprint
from apollia_core.libllama.model import Model
from tests.engine.random_models import ARCHITECTURES, ask

MIB = 1 << 20
ATTENTION_BYTES = 2 * 32 * 2  # of one layer of the random models, for a token: K and V, 32 wide, in f16
ATTENTION_LAYERS = {"llama": 2, "gemma3": 2, "lfm2": 1, "qwen35": 1, "mamba": 0}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpp_reports_the_cache_of_all_layers_without_allocating_it(models, architecture):
    with (
        closing(Model(models[architecture], gpu_layers=0)) as model,
        closing(Model(models[architecture], gpu_layers=0, sizes_only=True)) as outline,
    ):
        small, large = (footprint(outline, Sizes(tokens, 4)) for tokens in (512, 1536))
        assert small == footprint(model, Sizes(512, 4)) == Footprint(small.cache, small.cache, {})
    assert large.cache - small.cache == 1024 * ATTENTION_BYTES * ATTENTION_LAYERS[architecture]


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "qwen35"])
def test_the_default_cache_is_an_eighth_of_memory_whichever_layers_attend(models, monkeypatch, architecture):
    monkeypatch.setattr(sizes, "SMALLEST_CACHE", 256)
    monkeypatch.setattr(sizes, "memory_limit", lambda: 8 * 2048 * ATTENTION_BYTES)
    with closing(Model(models[architecture], gpu_layers=0)) as model:
        assert wanted_sizes(model, {}).cache_tokens == 2048 // ATTENTION_LAYERS[architecture]


class Reported:
    """A model of 32 layers of 200 MiB, with 4 KiB of cache a token in each, shared evenly by the GPUs."""

    layers, trained_context, path = 32, 131_072, "model.gguf"
    has_experts = is_recurrent = False

    def __init__(self, path, *, gpu_layers, sizes_only, cpu_expert_layers=()):
        assert sizes_only
        self.offloaded = range(self.layers)[-gpu_layers:] if gpu_layers else range(self.layers)
        self.cpu_experts = cpu_expert_layers

    def footprint(self, gpus, wanted):
        cache = wanted.cache_tokens * 4096 + self.is_recurrent * wanted.sequences * MIB
        used = dict.fromkeys(gpus, 0)
        for index, layer in enumerate(self.offloaded):
            weights = (20 if layer in self.cpu_experts else 200) * MIB
            used[gpus[index * len(gpus) // len(self.offloaded)]] += weights + cache
        return Footprint(cache * self.layers, cache * (self.layers - len(self.offloaded)), used)

    def close(self):
        pass


@pytest.fixture
def fit(monkeypatch):
    def fit(*room, traits=(), **settings):
        """`room` is each GPU's free MiB beyond the margin."""
        free = {f"GPU{index}": size * MIB + GPU_MARGIN for index, size in enumerate(room)}
        monkeypatch.setattr(sizes, "free_memory", lambda: free)
        monkeypatch.setattr(sizes, "memory_limit", lambda: 16 << 30)
        monkeypatch.setattr(sizes, "Model", type("Model", (Reported,), dict.fromkeys(traits, True)))
        monkeypatch.setattr(sizes, "footprint", lambda model, wanted: model.footprint([*free], wanted))
        placement, chosen = fit_to_gpus(Reported.path, settings)
        return (
            placement["gpu_layers"],
            len(placement["cpu_expert_layers"]),
            chosen and chosen.cache_tokens,
            chosen,
        )

    return fit


@pytest.mark.parametrize(
    ("room", "settings", "layers", "cache"),
    [
        ([80_000], {}, None, 32_768),  # An eighth of the host's memory would hold 16,384.
        ([6400 + 2048], {}, None, 16_384),
        ([6400 + 2047], {}, None, 16_128),
        ([6400 + 512], {}, None, 4096),
        ([6400 + 511], {}, 31, 4096),
        ([2160], {}, 10, 4096),
        ([216], {}, 1, 4096),
        ([215], {}, 0, None),
        ([-1000], {}, 0, None),
        ([], {}, 0, None),
        ([80_000, 3200 + 1024], {}, None, 16_384),
        ([6400 + 512], {"context_length": 25_600}, 23, 25_600),
        ([6400 + 512], {"cache_tokens": 25_600}, 23, 25_600),
        ([80_000], {"cache_tokens": 1000}, None, 1000),
        ([80_000], {"gpu_layers": 0}, 0, None),
        ([80_000], {"gpu_layers": 8}, 8, 21_760),  # The other layers' cache is on the host.
        ([2160], {"gpu_layers": 20}, 20, 4096),
    ],
)
def test_the_cache_shrinks_before_layers_leave_and_settings_hold(fit, room, settings, layers, cache):
    assert fit(*room, **settings)[:3] == (layers, 0, cache)


@pytest.mark.parametrize(
    ("room", "layers", "experts_moved"),
    [([6912], None, 0), ([6911], None, 1), ([1152], None, 32), ([1151], 31, 32), ([2016, 2016], None, 16)],
)
def test_experts_leave_before_layers_do(fit, room, layers, experts_moved):
    assert fit(*room, traits=["has_experts"])[:3] == (layers, experts_moved, 4096)


def test_recurrent_states_shrink_with_the_cache(fit):
    assert fit(80_000, traits=["is_recurrent"])[3] == Sizes(32_768, 64)
    assert fit(6400 + 512 + 512, traits=["is_recurrent"])[3] == Sizes(4096, 16)


def test_giving_way_is_logged_with_the_free_memory(fit, caplog):
    fit(80_000)
    assert not caplog.messages
    fit(2160)
    assert "10 layers on the GPU" in caplog.text and "3184 MiB on GPU0" in caplog.text


@pytest.mark.anyio
async def test_a_runtime_loads_with_the_cache_that_fits(models, monkeypatch):
    def on_a_gpu(model, wanted):
        real = footprint(model, wanted)
        return replace(real, host_cache=0, gpus={"GPU0": real.cache})

    monkeypatch.setattr(sizes, "SMALLEST_CACHE", 256)
    monkeypatch.setattr(sizes, "footprint", on_a_gpu)
    monkeypatch.setattr(sizes, "free_memory", lambda: {"GPU0": GPU_MARGIN + 1024 * 2 * ATTENTION_BYTES})
    async with Runtime(models["llama"], threads=1) as runtime:
        assert (await runtime.llm.complete(ask("s", "u"), max_tokens=5)).usage.completion_tokens == 5
        assert runtime.stats().cache_tokens == 1024
