"""The real Hugging Face client, against a hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.model import Model
from apollia_core.models import resolve
from apollia_core.models.gguf_files import choose
from apollia_core.models.inventory import models_here, remove
from apollia_core.models.reference import projector_of
from tests.models.tiny import split, write_checkpoint

COMMIT = "a" * 40
REPOSITORY = "owner/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if "misspelt" in path:  # as the hub answers someone who is not signed in
            return self.reply(401, b"{}", {"X-Error-Message": "Invalid username or password."})
        if "/revision/" in path and not path.endswith("/v2"):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if REPOSITORY not in path:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        hub.requests.append(path)
        if path.startswith("/api/"):
            files = [file for file in hub.folder.rglob("*") if file.is_file()]
            siblings = [
                {"rfilename": str(f.relative_to(hub.folder)), "size": f.stat().st_size} for f in files
            ]
            return self.reply(
                200, json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
            )
        file = hub.folder / path.partition(f"/{COMMIT}/")[2]
        if not file.is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        body = file.read_bytes()
        self.reply(200, body, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def loopback_only(host, *rest, look_up=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"the client tried to reach {host}"
    return look_up(host, *rest, **options)


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = tmp_path / "repository"
        server.folder.mkdir()
        server.requests = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def gguf_hub(hub, checkpoint):
    shutil.copy(resolve(f"{checkpoint}:Q8_0"), hub.folder / "tiny.q8_0.gguf")
    shutil.copy(resolve(f"{checkpoint}:Q4_0"), hub.folder / "tiny-Q4_0.gguf")
    split(resolve(f"{checkpoint}:F16"), hub.folder / "F16" / "tiny-F16.gguf", 4)
    return hub


def test_only_the_named_quantisation_is_downloaded(gguf_hub, capfd):
    assert resolve(f"{REPOSITORY}:q4_0").read_bytes() == (gguf_hub.folder / "tiny-Q4_0.gguf").read_bytes()
    assert {path.rpartition("/")[2] for path in gguf_hub.requests} == {"tiny", "tiny-Q4_0.gguf"}
    assert capfd.readouterr() == ("", "")


def test_progress_goes_to_standard_error(gguf_hub, capfd):
    resolve(REPOSITORY, progress=True)
    out, err = capfd.readouterr()
    assert out == ""
    assert "tiny.q8_0.gguf" in err


def test_a_split_model_is_downloaded_whole_and_loads(gguf_hub):
    path = resolve(f"{REPOSITORY}:F16")
    assert path.name == "tiny-F16-00001-of-00003.gguf"
    Model(path).close()

    path.with_name("tiny-F16-00002-of-00003.gguf").unlink()
    Model(resolve(f"{REPOSITORY}:F16")).close()


def test_a_missing_quantisation_lists_the_others(gguf_hub):
    with pytest.raises(ModelLoadError, match="no Q4_K_M file; it offers F16, Q4_0, Q8_0"):
        resolve(f"{REPOSITORY}:Q4_K_M")


def test_what_was_resolved_needs_no_network(gguf_hub):
    first = resolve(REPOSITORY)
    gguf_hub.requests.clear()
    assert resolve(REPOSITORY) == first
    assert gguf_hub.requests == []


def test_safetensors_are_converted_once(hub, tmp_path):
    write_checkpoint(hub.folder, shards=2)
    (hub.folder / "pytorch_model.bin").write_bytes(b"the same weights again")
    path = resolve(REPOSITORY)
    assert path.name == "tiny-Q8_0.gguf"
    assert not any("pytorch" in request for request in hub.requests)

    hub.requests.clear()
    shutil.rmtree(tmp_path / "downloads")
    assert resolve(REPOSITORY) == resolve(f"{REPOSITORY}:Q8_0") == path
    assert hub.requests == []


def test_a_file_that_the_first_release_converted_is_used_as_it_is(hub, cache, checkpoint):
    entry = cache / "models-v1" / "hub" / "owner" / "tiny"
    entry.mkdir(parents=True)
    stored = shutil.copy(resolve(checkpoint), entry / "tiny-Q8_0.gguf")
    (entry / "default.path").write_text("tiny-Q8_0.gguf")
    assert resolve(REPOSITORY) == stored
    assert hub.requests == []


def test_another_quantisation_is_made_offline(hub, monkeypatch):
    write_checkpoint(hub.folder)
    resolve(REPOSITORY)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(f"{REPOSITORY}:F16").name == "tiny-F16.gguf"
    assert hub.requests == []


def test_settings_and_templates_are_downloaded(hub):
    write_checkpoint(hub.folder)
    (hub.folder / "generation_config.json").write_text('{"top_k": 20}')
    (hub.folder / "chat_template.jinja").write_text("chat")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    model = Model(resolve(REPOSITORY), vocab_only=True)
    keys = ("general.sampling.top_k", "tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    assert [model.metadata(key) for key in keys] == ["20", "chat", "tools"]
    model.close()


@pytest.mark.parametrize(
    ("model_type", "message"), [("gpt2", "architecture 'gpt2'"), ("granitemoehybrid", "mamba layers")]
)
def test_an_unsupported_architecture_is_refused_before_its_weights_are_downloaded(hub, model_type, message):
    write_checkpoint(hub.folder, model_type=model_type)
    with pytest.raises(ModelLoadError, match=message):
        resolve(REPOSITORY)
    assert not any("safetensors" in request for request in hub.requests)


def test_an_unsupported_tokenizer_is_refused_before_the_weights_are_downloaded(hub):
    write_checkpoint(hub.folder)
    tokenizer = json.loads((hub.folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = {"type": "Split", "pattern": {"Regex": "as Tekken does"}}
    (hub.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelLoadError, match="splits text"):
        resolve(REPOSITORY)
    assert not any(request.endswith(".safetensors") for request in hub.requests)


def test_a_file_a_revision_and_a_projector_are_fetched_listed_and_removed(gguf_hub):
    (gguf_hub.folder / "mmproj-F16.gguf").write_bytes(b"GGUF")
    path = resolve(f"https://huggingface.co/{REPOSITORY}/blob/main/tiny-Q4_0.gguf")
    assert (path.name, projector_of(path).name) == ("tiny-Q4_0.gguf", "mmproj-F16.gguf")
    split_model = resolve(f"hf.co/{REPOSITORY}@v2:F16")
    assert any(request.endswith("/revision/v2") for request in gguf_hub.requests)
    assert projector_of(split_model) == projector_of(path)
    names = [held.name for held in models_here() if held.holder == "downloaded"]
    assert names == [f"{REPOSITORY}/tiny-Q4_0.gguf", f"{REPOSITORY}@v2:F16"]
    assert list(map(resolve, names)) == [path, split_model]
    for name, cause in (("@v3", "no such branch"), ("/other.gguf", "has no other.gguf")):
        with pytest.raises(ModelLoadError, match=cause):
            resolve(REPOSITORY + name)
    content = path.resolve()
    assert remove(REPOSITORY) > 1000 and not content.exists() and split_model.exists()


def test_a_misspelt_name_is_not_blamed_on_a_password(hub):
    with pytest.raises(ModelLoadError, match="check its spelling") as raised:
        resolve("owner/misspelt")
    assert "password" not in str(raised.value)


def test_unknown_and_empty_repositories(hub):
    with pytest.raises(ModelLoadError, match="neither a local path nor a repository"):
        resolve("owner/other")
    with pytest.raises(ModelLoadError, match="neither GGUF files nor safetensors"):
        resolve(REPOSITORY)


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        (None, "Qwen3-8B-Q4_K_M.gguf"),
        ("Q4_K", "Qwen3-8B-Q4_K.gguf"),
        ("F16", "Qwen3-8B-fp16.gguf"),
        ("BF16", "Qwen3-8B-BF16.gguf"),
        ("Q4_0", "Qwen3-8B-Q4_0.gguf"),
        ("IQ4_XS", "Qwen3-8B.i1-IQ4_XS.gguf"),
        ("UD-Q4_K_XL", "Qwen3-8B-UD-Q4_K_XL.gguf"),
    ],
)
def test_similar_names_are_told_apart(quantisation, expected):
    labels = ("Q4_K_M", "Q4_K", "fp16", "BF16", "Q4_0", "Q4_0_4_4", "UD-Q4_K_XL", "Q8_0")
    names = [f"Qwen3-8B-{label}.gguf" for label in labels] + ["Qwen3-8B.i1-IQ4_XS.gguf", "mmproj-F16.gguf"]
    assert choose(dict.fromkeys(names, 8 * 10**9), quantisation, where="here") == [expected]
