"""References as people paste them, other programs' models, and choosing among files."""

import json
import shutil

import pytest

from apollia_core.errors import ModelLoadError
from apollia_core.models import resolve
from apollia_core.models.gguf_files import choose, projector_among
from apollia_core.models.hub_names import HubName
from apollia_core.models.inventory import models_here, remove
from apollia_core.models.reference import projector_of


@pytest.fixture
def home(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path


def gguf_at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"GGUF")
    return path


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("hf.co/a/b:q4_k_m", HubName("a/b", quantisation="Q4_K_M")),
        ("hf.co/a/b:latest", HubName("a/b")),
        ("https://huggingface.co/a/b/", HubName("a/b")),
        ("https://huggingface.co/a/b/tree/main", HubName("a/b")),
        ("https://huggingface.co/a/b/blob/v2/Q8_0/c.gguf", HubName("a/b", "v2", "Q8_0/c.gguf")),
        ("https://huggingface.co/a/b/resolve/main/c.gguf?download=true", HubName("a/b", file="c.gguf")),
        ("a/b/c.gguf", HubName("a/b", file="c.gguf")),
        ("a/b@v2:Q8_0", HubName("a/b", "v2", quantisation="Q8_0")),
        ("a/b:Q8_0@refs/pr/3", HubName("a/b", "refs/pr/3", quantisation="Q8_0")),
        ("a/b/../c.gguf", None),
        ("a/c.gguf", None),
        ("https://example.com/a/b", None),
        ("Why is a/b wrong?", None),
    ],
)
def test_each_way_to_name_a_model_on_the_hub(text, meant):
    assert HubName.parse(text) == meant


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("gpt-oss-20b-MXFP4.gguf", ["eagle3-gpt-oss-20b-Q8_0.gguf"]),
        ("m-F16.gguf", ["mtp-m-Q8_0.gguf", "dflash-m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf", "m.imatrix.gguf"]),
        ("m-MTP-Q4_K_M.gguf", ["m-MTP-BF16.gguf"]),
        ("m-UD-Q4_K_M.gguf", ["m-Q8_0.gguf"]),
        ("m-MXFP4_MOE.gguf", ["m-BF16.gguf"]),
        ("m-Q8_0.gguf", ["m-Q4_0.gguf"]),
    ],
)
def test_the_default_is_llama_cpps_and_never_a_draft_or_a_projector(chosen, others):
    assert choose(dict.fromkeys([chosen, *others], 8 * 10**9), None, where="here") == [chosen]


def test_a_draft_that_was_cached_as_the_model_is_not_used(home, cache):
    entry = cache / "models-v1/hub/a/b"
    entry.mkdir(parents=True)
    (entry / "default.path").write_text(str(gguf_at(home / "eagle3-b-Q8_0.gguf")))
    right = gguf_at(home / ".lmstudio/models/a/b/b-MXFP4.gguf")
    assert resolve("a/b") == right


def test_a_folder_of_several_models_is_not_guessed_at(home):
    first, _ = gguf_at(home / "all/qwen-Q4_K_M.gguf"), gguf_at(home / "all/qwen-Q8_0.gguf")
    gguf_at(home / "all/mmproj-F16.gguf")
    assert projector_of(first).name == "mmproj-F16.gguf" and resolve(f"{home}/all:Q4_K_M") == first
    gguf_at(home / "all/gemma-Q8_0.gguf")
    with pytest.raises(ModelLoadError, match=r"several models.*gemma-Q8_0\.gguf, qwen-Q4_K_M\.gguf"):
        resolve(home / "all")
    assert projector_of(first) is None


def test_a_projector_is_matched_by_name_and_precision():
    names = [
        "a-Q4_K_M.gguf",
        "b-F16.gguf",
        "mmproj-a-f16.gguf",
        "mmproj-a-Q8_0.gguf",
        "mmproj-b-f16.gguf",
        "mmproj-b-Q8_0.gguf",
    ]
    assert [projector_among(names, model, is_one_model=False) for model in names[:2]] == names[3:5]


def test_ollamas_and_lm_studios_models_are_used_where_they_lie_and_never_removed(home):
    """`make real-servers` does this with a store that Ollama wrote."""
    model, projector = (gguf_at(home / f"ollama/blobs/sha256-{digest}") for digest in ("aa", "bb"))
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in (("model", "aa"), ("projector", "bb"))
    ]
    for name in (
        "registry.ollama.ai/library/tiny/latest",
        "hf.co/a/b/Q8_0",
        "registry.ollama.ai/library/cloud/latest",
    ):
        gguf_at(manifest := home / "ollama/manifests" / name)
        manifest.write_text(json.dumps({"layers": None if "cloud" in name else layers}))
    studio = gguf_at(home / ".lmstudio/models/c/d-GGUF/d-Q4_K_M.gguf")
    assert {resolve(name) for name in ("tiny", "Tiny:latest", "hf.co/a/b:Q8_0", "a/b:q8_0")} == {model}
    assert (projector_of(model), resolve("c/d-GGUF")) == (projector, studio)
    assert [resolve(held.name) for held in models_here()] == [model, model, studio]
    for name in ("tiny", "c/d-GGUF", str(studio)):
        with pytest.raises(ModelLoadError, match="not among"):
            remove(name)


def test_a_converted_folder_is_listed_and_removed_and_its_source_stays(home, checkpoint):
    kept, gone = resolve(f"{checkpoint}:F16"), resolve(checkpoint)
    assert {held.name for held in models_here()} == {str(kept), str(gone)}
    size = gone.stat().st_size
    assert remove(str(gone)) == size and not gone.exists() and kept.exists()
    assert shutil.copy(checkpoint / "model.safetensors", home / "still-there")
