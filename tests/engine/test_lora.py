import gguf
import numpy as np
import pytest

from apollia_core import Runtime
from apollia_core.errors import ModelLoadError

FRANCE = [{"role": "user", "content": "Paris is lovely. " * 80 + "What is the capital of France?"}]


def adapter(path, strength, width=576):
    """A change of rank 4 to one matrix of SmolLM2-135M."""
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    writer.add_tensor("blk.9.attn_output.weight.lora_a", rng.normal(size=(4, width)).astype("f4"))
    writer.add_tensor(
        "blk.9.attn_output.weight.lora_b", (strength * rng.normal(size=(width, 4))).astype("f4")
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_adapter_changes_the_model_by_its_weights_and_shares_no_state_on_disk(chat_model, tmp_path):
    def first_token(lora):
        with Runtime(chat_model, lora=lora, context_length=1024, prefix_cache_dir=tmp_path / "kv") as runtime:
            reply = runtime.blocking.complete(FRANCE, max_tokens=1, logprobs=True, logit_bias={504: 100})
            assert runtime.stats().restored_tokens == 0
            return reply.logprobs[0].logprob

    plain = first_token(None)
    assert first_token(adapter(tmp_path / "nothing.gguf", 0)) == pytest.approx(plain, abs=0.05)
    assert abs(first_token(adapter(tmp_path / "strong.gguf", 1)) - plain) > 0.5


def test_a_file_that_is_not_this_models_adapter_is_refused(chat_model, tmp_path):
    for wrong in (adapter(tmp_path / "narrow.gguf", 1, width=64), chat_model, tmp_path / "absent.gguf"):
        with pytest.raises(ModelLoadError, match=wrong.name), Runtime(chat_model, lora=wrong):
            pass
