"""Writes a Q8_0 model of SmolLM2-1.7B's shape with random weights, to time a machine that cannot download it.

    python scripts/random_weights.py SMOLLM2.gguf OUTPUT.gguf

The first file, a SmolLM2 of any size, gives the tokenizer and the chat template.
"""

import math
import sys
from pathlib import Path

import gguf
import numpy as np

from apollia_core.bench.workloads.formats import Shape, matrix_sizes, writing_llama

SMOLLM2 = Shape(24, 2048, 8192, heads=32, kv_heads=32, head_size=64, vocabulary=49_152)
BLOCK = np.dtype([("scale", np.float16), ("values", np.int8, 32)])
BYTE_DEVIATION = 74


def write(tokenizer: Path, output: Path, shape: Shape = SMOLLM2) -> None:
    fields, rng = gguf.GGUFReader(tokenizer).fields, np.random.default_rng(0)
    kinds = fields["tokenizer.ggml.token_type"].contents()
    is_text = np.isin(kinds, [gguf.TokenType.NORMAL, gguf.TokenType.BYTE])
    with writing_llama(shape, output, positions=8192) as writer:
        for field in fields.values():
            if field.name.startswith("tokenizer."):
                writer.add_key_value(field.name, field.contents(), *field.types)
        for name, size in matrix_sizes(shape).items():
            stored = bytearray(rng.bytes(math.prod(size) // 32 * BLOCK.itemsize))
            blocks = np.frombuffer(stored, BLOCK).reshape(*size[:-1], -1)
            blocks["values"][blocks["values"] == -128] = 0
            if name == "token_embd":  # Only text is ever among the best, so a reply runs to its `max_tokens`.
                blocks["scale"] = np.where(is_text, 0.05, 0.005)[:, None] / BYTE_DEVIATION
            else:  # With more attention, a reply would repeat itself, and drafts would flatter us.
                blocks["scale"] = (0.3 if "attn_output" in name else 1) / size[-1] ** 0.5 / BYTE_DEVIATION
            writer.add_tensor(
                f"{name}.weight", blocks.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0
            )


if __name__ == "__main__":
    write(*map(Path, sys.argv[1:3]))
