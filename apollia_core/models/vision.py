"""SmolVLM and Idefics3: a Llama with a SigLIP encoder, which becomes a projector file of its own."""

from __future__ import annotations

import gguf

from apollia_core.models.checkpoint import Checkpoint, Tensor

MODEL_TYPES = ("idefics3", "smolvlm")
_PARTS = ("model.vision_model.", "model.connector.")
# What transformers assumes where config.json is silent.
_TEXT_DEFAULTS = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "layer_norm_eps": 1e-6,
}


class TextPart(Checkpoint):
    """The language model, as if it were a checkpoint of its own."""

    def __init__(self, whole: Checkpoint) -> None:
        self.folder = whole.folder
        tied = {"tie_word_embeddings": whole.config.get("tie_word_embeddings", False)}
        self.config = _TEXT_DEFAULTS | whole.config.get("text_config", {}) | tied

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors().items()
        return {
            name.replace("model.text_model.", "model."): t
            for name, t in tensors
            if not name.startswith(_PARTS)
        }


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> tuple[dict[str, Tensor], int]:
    """Writes the projector's metadata. Returns its tensors and its number of layers."""
    config = _VISION_DEFAULTS | checkpoint.config["vision_config"]
    if not (preprocessing := checkpoint.settings("preprocessor_config.json")):
        raise KeyError("preprocessor_config.json")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(checkpoint.config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(checkpoint.config.get("scale_factor", 2))
    writer.add_vision_image_size(config["image_size"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_block_count(config["num_hidden_layers"])
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(preprocessing["image_mean"])
    writer.add_vision_image_std(preprocessing["image_std"])
    writer.add_vision_preproc_image_size(preprocessing["size"]["longest_edge"])
    tensors = {name: tensor for name, tensor in checkpoint.tensors().items() if name.startswith(_PARTS)}
    return tensors, config["num_hidden_layers"]
