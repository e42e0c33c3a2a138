"""The KV cache in 8 bits."""

from contextlib import closing

import pytest

from apollia_core import Runtime
from apollia_core.engine.sizes import footprint, wanted_sizes
from apollia_core.libllama.model import Model

pytestmark = pytest.mark.anyio


async def test_it_answers_as_f16_does_in_our_kernels_and_keeps_its_own_disk_entries(chat_model, tmp_path):
    messages = [{"role": "user", "content": "Nothing happened. " * 90 + "What is the capital of France?"}]
    cached = []
    for kind in ("f16", "q8_0", "q8_0"):
        async with Runtime(chat_model, cache_type=kind, gpu_layers=0, prefix_cache_dir=tmp_path) as runtime:
            reply = await runtime.llm.complete(messages, max_tokens=12, temperature=0)
            assert "Paris" in reply.content
            assert not [reason for reason in runtime.stats().kernel_fallbacks if "attention" in reason]
            cached.append(reply.usage.cached_tokens)
    assert cached[0] == cached[1] == 0 < cached[2]


def test_a_token_takes_17_bytes_for_each_32(chat_model):
    def size(tokens, kind):
        return footprint(model, wanted_sizes(model, {"cache_tokens": tokens, "cache_type": kind})).cache

    with closing(Model(chat_model, gpu_layers=0)) as model:
        assert (size(1024, "q8_0") - size(512, "q8_0")) * 32 == (size(1024, "f16") - size(512, "f16")) * 17


def test_another_type_is_refused(chat_model):
    with pytest.raises(ValueError, match="cache_type must be 'f16' or 'q8_0'"):
        Runtime(chat_model, cache_type="q4_0")
