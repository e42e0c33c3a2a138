"""A converted model computes what its checkpoint defines, or is refused."""

import json

import pytest

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.model import Model
from apollia_core.models import resolve
from apollia_core.models.convert import check_supported
from apollia_core.models.decoders import DECODERS
from tests.models import logits
from tests.models.tiny import CONFIG, VARIANTS, write_checkpoint

pytestmark = pytest.mark.usefixtures("cache")


def test_every_architecture_has_a_variant():
    assert {(CONFIG | config)["model_type"] for config in VARIANTS.values()} == DECODERS.keys()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_checkpoint(tmp_path, variant):
    folder = write_checkpoint(tmp_path / variant, **VARIANTS[variant])
    converted = logits.by_llama_cpp(resolve(f"{folder}:F32"))
    assert logits.error(converted, logits.by_numpy(folder)) < logits.TOLERANCE


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "mamba layers"),
        ("granitemoehybrid", {"layer_types": None}, "mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "mixture of experts"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "'nope'"),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1, 1]}, "every fourth layer"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, "every fourth layer"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 8}}, "beta_fast 8"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ("qwen2", {"hidden_act": "gelu"}, "activation gelu"),
    ],
)
def test_another_variant_is_refused_from_its_config_alone(tmp_path, variant, change, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | VARIANTS[variant] | change))
    with pytest.raises(ModelLoadError, match=f"{message}.*holds GGUF files"):
        check_supported(tmp_path, None)


@pytest.mark.parametrize(
    ("variant", "tensor", "message"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj.bias", "k_proj.bias"),
        ("qwen2-untied", "lm_head", "lm_head"),
        ("qwen3", "model.layers.1.self_attn.q_norm", "attn_q_norm"),
        ("granitemoehybrid", "model.layers.1.shared_mlp.input_linear", "input_linear"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, variant, tensor, message):
    with pytest.raises(ModelLoadError, match=message):
        resolve(write_checkpoint(tmp_path / "tiny", without=tensor, **VARIANTS[variant]))


@pytest.mark.parametrize(
    ("variant", "change", "length"),
    [
        ("mistral", {"sliding_window": 32}, 32),
        ("qwen2", {"sliding_window": 32}, 128),
        ("qwen2", {"sliding_window": 32, "use_sliding_window": False}, 128),
        ("qwen2", {"sliding_window": 32, "use_sliding_window": True}, 32),
        ("qwen3-yarn", {"max_position_embeddings": 40}, 128),
    ],
)
def test_the_context_length(tmp_path, variant, change, length):
    model = Model(resolve(write_checkpoint(tmp_path / "tiny", **VARIANTS[variant] | change)))
    assert model.trained_context == length
    model.close()
