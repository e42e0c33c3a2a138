import runpy
from pathlib import Path

import pytest

from apollia_core import Runtime
from apollia_core.bench.workloads.formats import Shape
from tests.engine.random_models import SIZE, ask, write_model


@pytest.mark.anyio
async def test_a_model_with_random_weights_writes_varied_text_up_to_the_limit(tmp_path):
    write = runpy.run_path(str(Path(__file__).parents[2] / "scripts/random_weights.py"))["write"]
    shape = Shape(1, 256, 64, heads=2, kv_heads=2, head_size=32, vocabulary=SIZE)
    write(write_model(tmp_path / "tokenizer.gguf", "llama"), tmp_path / "random.gguf", shape)
    async with Runtime(tmp_path / "random.gguf", threads=1) as runtime:
        reply = await runtime.llm.complete(ask("s", "u"), max_tokens=60, temperature=0.7, top_k=40, seed=0)
    assert reply.usage.completion_tokens == 60
    assert len(set(reply.content)) > 10
