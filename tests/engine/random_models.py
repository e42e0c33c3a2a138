"""Tiny random-weight models whose replies are one letter a token, so that text gives the tokens back."""

import random
import string
from contextlib import closing

import gguf
import numpy as np

from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import PromptBuilder
from apollia_core.types import Request

WIDTH, LAYERS, FIRST_BYTE = 64, 2, 3
SIZE = FIRST_BYTE + 256
FEED_FORWARD = {"ffn_norm": (64,), "ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
ATTENTION = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
HEAD_NORMS = {"attn_q_norm": (32,), "attn_k_norm": (32,)}
CONVOLUTION = {"shortconv.conv": (64, 3), "shortconv.in_proj": (192, 64), "shortconv.out_proj": (64, 64)}
MAMBA = {
    "ssm_in": (256, 64),
    "ssm_conv1d": (128, 4),
    "ssm_conv1d.bias": (128,),
    "ssm_x": (36, 128),
    "ssm_dt": (128, 4),
    "ssm_dt.bias": (128,),
    "ssm_a": (128, 16),
    "ssm_d": (128,),
    "ssm_out": (64, 128),
}
GEMMA = FEED_FORWARD | ATTENTION | HEAD_NORMS | {"post_attention_norm": (64,), "post_ffw_norm": (64,)}
QWEN_FEED_FORWARD = {name.replace("ffn_norm", "post_attention_norm"): v for name, v in FEED_FORWARD.items()}
DELTA_NET = {
    "attn_qkv": (128, 64),
    "attn_gate": (64, 64),
    "ssm_conv1d": (128, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_alpha": (2, 64),
    "ssm_beta": (2, 64),
    "ssm_norm": (32,),
    "ssm_out": (64, 64),
}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q": (128, 64)}
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"
ARCHITECTURES = {
    "llama": ([FEED_FORWARD | ATTENTION] * 2, {}),
    "gemma3": ([GEMMA] * 2, {"attention.sliding_window": 16, "attention.sliding_window_pattern": 2}),
    "lfm2": ([FEED_FORWARD | CONVOLUTION, FEED_FORWARD | ATTENTION | HEAD_NORMS], {"shortconv.l_cache": 3}),
    "mamba": (
        [MAMBA] * 2,
        {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 4},
    ),
    "qwen35": (
        [QWEN_FEED_FORWARD | DELTA_NET, QWEN_FEED_FORWARD | GATED_ATTENTION],
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 64,
            "ssm.state_size": 32,
            "ssm.time_step_rank": 2,
            "ssm.group_count": 1,
            "full_attention_interval": 2,
            "rope.dimension_sections": [6, 5, 5, 0],
        },
    ),
}


def write_model(path, architecture, seed=0, *, template=TEMPLATE, quantised=False):
    layers, settings = ARCHITECTURES[architecture]
    rng, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, architecture)
    sizes = {
        "context_length": 2048,
        "embedding_length": WIDTH,
        "block_count": LAYERS,
        "feed_forward_length": 96,
    }
    for key, value in (sizes | settings | {"attention.head_count": 2}).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_head_count_kv([int("attn_k" in layer or architecture == "qwen35") for layer in layers])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *("▁" if b == 32 else f"<0x{b:02X}>" for b in range(256))])
    writer.add_token_types([2, 3, 3, *(1 if byte == 32 else 6 for byte in range(256))])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)

    def weights(shape):
        return (rng.normal(size=shape) * 1.5 / shape[-1] ** 0.5 + (len(shape) == 1)).astype(np.float32)

    speaks = np.isin(np.arange(SIZE) - FIRST_BYTE, list(string.ascii_lowercase.encode()))
    writer.add_tensor("token_embd.weight", weights((SIZE, WIDTH)))
    writer.add_tensor("output.weight", weights((SIZE, WIDTH)) * speaks[:, None] * 3)
    writer.add_tensor(
        f"{'token_embd' if architecture == 'lfm2' else 'output'}_norm.weight", weights((WIDTH,))
    )
    for index, layer in enumerate(layers):
        for name, shape in (layer | {"attn_norm": (WIDTH,)}).items():
            suffix = "" if name.endswith(".bias") or name in ("ssm_a", "ssm_d") else ".weight"
            # Slow decay, so that a state from the wrong place still shows many tokens later.
            tensor, kind = -abs(weights(shape)) / 30 if name == "ssm_a" else weights(shape), None
            if quantised and len(shape) == 2 and shape[1] % 32 == 0:
                kind = gguf.GGMLQuantizationType.Q8_0
                tensor = gguf.quantize(tensor, kind)
            writer.add_tensor(f"blk.{index}.{name}{suffix}", tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def cold_logits(path, texts):
    """The logits after every token of each text, from a cold, lone run of llama-cpp-python's `Llama`."""
    from llama_cpp import Llama

    settings = {"n_ctx": 2048, "logits_all": True, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    with closing(Llama(str(path), **settings)) as reference:
        for tokens in texts:
            reference.reset()
            reference._ctx.kv_cache_clear()
            reference.eval(list(tokens))
            yield reference.scores[: len(tokens)]


def regret(path, conversations, replies):
    """How far the worst token of the greedy `replies` is below the best, in a cold run."""
    with closing(Model(path, vocab_only=True)) as model:
        prompts = PromptBuilder(model, Vocabulary(model), context_length=2048)
        texts = [
            prompts.build(Request(messages)).tokens + [FIRST_BYTE + byte for byte in reply.encode()]
            for messages, reply in zip(conversations, replies, strict=True)
        ]
    worst = 0.0
    for logits, text, reply in zip(cold_logits(path, texts), texts, replies, strict=True):
        count = len(reply.encode())
        rows = logits[-count - 1 : -1]
        worst = max(worst, (rows.max(1) - rows[np.arange(count), text[-count:]]).max())
    return worst


def letters(seed, count):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


def ask(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
