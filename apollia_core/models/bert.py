"""The BERT family, as cross-encoders, and as embedders with sentence-transformers' pooling and prompts."""

from __future__ import annotations

import gguf
import numpy as np

from apollia_core.models import embedding_keys
from apollia_core.models.checkpoint import Checkpoint, Tensor, Weights
from apollia_core.models.vocabulary import write_vocabulary

_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"
# The two layers of a cross-encoder's head, under RoBERTa's names, which gguf knows.
_HEAD = {
    "pooler.dense": "classifier.dense",
    "classifier": "classifier.out_proj",
    "classifier.dense": "classifier.dense",
    "classifier.out_proj": "classifier.out_proj",
}


def check(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    for key, expected in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if config.get(key, expected) != expected:
            raise ValueError(f"{key} {config[key]} is not supported")


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Tensor]:
    config = checkpoint.config
    tensors, head = {}, {}
    for name, tensor in checkpoint.tensors().items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        if name.startswith(("embeddings.", "encoder.")) and not name.endswith("_ids"):
            tensors[name.replace(".gamma", ".weight").replace(".beta", ".bias")] = tensor
        elif (layer := name.rpartition(".")[0]) in _HEAD:
            head[name.replace(layer, _HEAD[layer])] = tensor

    # RoBERTa counts positions from after its padding token.
    first_position = config["pad_token_id"] + 1 if config["model_type"] == "xlm-roberta" else 0
    positions = config["max_position_embeddings"] - first_position
    tensors[_POSITIONS] = tensors[_POSITIONS].rows(first_position, positions)
    ranks = "classifier.out_proj.weight" in head and head["classifier.out_proj.weight"].shape[0] == 1
    if ranks and config["type_vocab_size"] > 1:
        tensors[_WORDS] = _with_second_segment(tensors[_WORDS], tensors[_SEGMENTS])
        size = write_vocabulary(checkpoint, writer, padded_size=tensors[_WORDS].shape[0])
        writer.add_uint32(embedding_keys.SECOND_SEGMENT, size // 2)
    else:
        tensors[_WORDS] = tensors[_WORDS].rows(0, write_vocabulary(checkpoint, writer))
    writer.add_context_length(positions)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    if ranks:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        return tensors | head
    _describe_sentence_model(checkpoint, writer)
    return tensors


def _with_second_segment(words: Tensor, segments: Tensor) -> Tensor:
    """BERT adds one vector to the query's tokens and another to the text's; llama.cpp adds the first to all.

    So each token gets a twin, which carries the difference.
    """

    def read() -> Weights:
        rows, added = words.read().astype(np.float32), segments.read().astype(np.float32)
        return np.concatenate([rows, rows + (added[1] - added[0])])

    return Tensor((2 * words.shape[0], *words.shape[1:]), read)


def _describe_sentence_model(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    modules = {step["type"].rpartition(".")[2]: step["path"] for step in checkpoint.settings("modules.json")}
    if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"the module {', '.join(sorted(unknown))} is not supported")

    modes = ["mean"]
    if "Pooling" in modules:
        pooling = checkpoint.settings(f"{modules['Pooling']}/config.json")
        flags = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_")]
        modes = [flag for flag in flags if pooling[f"pooling_mode_{flag}"]] or [str(pooling["pooling_mode"])]
    if len(modes) != 1 or modes[0] not in _POOLING:
        raise ValueError(f"the pooling {' + '.join(modes)} is not supported")
    writer.add_pooling_type(_POOLING[modes[0]])

    if window := checkpoint.settings("sentence_bert_config.json").get("max_seq_length"):
        writer.add_uint32(embedding_keys.WINDOW, window)
    usage = checkpoint.settings("config_sentence_transformers.json")
    # Length carries meaning only for a model that is not compared by cosine.
    by_cosine = (usage.get("similarity_fn_name") or "cosine") == "cosine"
    writer.add_bool(embedding_keys.NORMALISE, by_cosine or "Normalize" in modules)
    prompts = usage.get("prompts") or {}
    writer.add_string(embedding_keys.QUERY_PREFIX, prompts.get("query", ""))
    writer.add_string(embedding_keys.DOCUMENT_PREFIX, prompts.get("document") or prompts.get("passage", ""))
