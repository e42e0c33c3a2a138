import codecs
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from apollia_core.errors import ModelLoadError
from apollia_core.models import convert, resolve
from tests.models.tiny import split, write_checkpoint

pytestmark = pytest.mark.usefixtures("cache")


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def leftovers(cache):
    return [path.name for path in cache.rglob("*") if path.suffix in (".gguf", ".partial", ".path")]


def resolve_in_process(reference, prelude=""):
    code = f"import sys\nfrom apollia_core.models import resolve\n{prelude}\nprint(resolve(sys.argv[1]))"
    command = [sys.executable, "-B", "-c", code, reference]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_weights_survive_conversion(checkpoint):
    converted = tensors_of(resolve(f"{checkpoint}:F32"))
    source = {name: w.astype(np.float32) for name, w in load_file(checkpoint / "model.safetensors").items()}
    assert np.array_equal(converted["token_embd.weight"].data, source["model.embed_tokens.weight"])
    # In each head of 32 rows, rows 0 and 16 become neighbours.
    queries = source["model.layers.0.self_attn.q_proj.weight"]
    assert np.array_equal(converted["blk.0.attn_q.weight"].data[[0, 1, 2, 33]], queries[[0, 16, 1, 48]])


def test_the_default_quantisation_follows_the_size(checkpoint, tmp_path, monkeypatch):
    assert tensors_of(resolve(checkpoint))["blk.0.ffn_up.weight"].tensor_type.name == "Q8_0"
    monkeypatch.setattr(convert, "SMALL_MODEL_PARAMETERS", 1000)
    assert resolve(write_checkpoint(tmp_path / "large")).name == "large-Q4_K_M.gguf"


def test_a_checkpoint_is_converted_once_until_it_changes(checkpoint):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: resolve(checkpoint).stat().st_ino, range(4)))) == 1
    first = resolve(checkpoint)
    write_checkpoint(checkpoint, rope_theta=500_000)
    assert resolve(checkpoint) != first


def test_a_byte_order_mark_in_the_settings_changes_nothing(checkpoint, tmp_path):
    marked = write_checkpoint(tmp_path / "marked" / "tiny")
    for folder in (checkpoint, marked):
        (folder / "generation_config.json").write_text('{"top_k": 20}')
    for file in marked.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert resolve(marked).read_bytes() == resolve(checkpoint).read_bytes()


def test_a_gguf_file_or_its_folder_is_used_where_it_is(checkpoint, tmp_path):
    split(resolve(checkpoint), tmp_path / "parts" / "m.gguf", 4)
    first, second, third = sorted((tmp_path / "parts").iterdir())
    assert resolve(first) == resolve(second) == resolve(tmp_path / "parts") == first
    third.unlink()
    with pytest.raises(ModelLoadError, match=f"{third.name} is missing"):
        resolve(first)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("/absent.gguf", "no such file"),
        ("/model.safetensors", "not a GGUF file"),
        ("/config.json:Q8_0", "quantisation is fixed"),
        (":Q9", "cannot convert to Q9; choose from F16"),
    ],
)
def test_bad_references(checkpoint, suffix, message):
    with pytest.raises(ModelLoadError, match=message):
        resolve(f"{checkpoint}{suffix}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {}}, "already quantised"),
        ({"without": "model.layers.0.mlp.up_proj"}, "ffn_up"),
    ],
)
def test_an_unusable_checkpoint_leaves_nothing(tmp_path, cache, change, message):
    with pytest.raises(ModelLoadError, match=message):
        resolve(write_checkpoint(tmp_path / "odd", **change))
    assert leftovers(cache) == []


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(checkpoint, cache, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-10])
    with pytest.raises(ModelLoadError, match=f"{name} is damaged"):
        resolve(checkpoint)
    assert leftovers(cache) == []


def test_generation_settings_must_be_an_object(checkpoint):
    (checkpoint / "generation_config.json").write_text("[]")
    with pytest.raises(ModelLoadError, match="must hold a JSON object"):
        resolve(checkpoint)


def test_a_failed_write_leaves_nothing(checkpoint, cache):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
    assert "ModelLoadError: cannot" in resolve_in_process(checkpoint, limit).stderr
    assert leftovers(cache) == []


def test_a_conversion_that_was_killed_is_started_again(checkpoint, cache):
    die = "import os; from apollia_core.models import convert; convert.quantize = lambda *_: os._exit(9)"
    assert resolve_in_process(checkpoint, die).returncode == 9
    assert leftovers(cache) == ["tiny-Q8_0.gguf.partial"]
    assert resolve(checkpoint).is_file()
    assert not list(cache.rglob("*.partial"))
