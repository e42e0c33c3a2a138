import pytest

from apollia_core import Runtime
from apollia_core.llm.config import load_config
from apollia_core.testing import ScriptedBackend
from tests.backends.server import Provider

CONFIG = """\
# Réglages
default_backend = "lab"
fallback = ["ollama"]

[backends.lab]
type = "openai"
model = "qwen3"
base_url = "URL/v1"
api_key_env = "LAB_KEY"
price = { input_per_mtok = 1, output_per_mtok = 2.5 }

[backends.ollama]
model = "llama3"
base_url = "URL"
"""
AS_SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "indented, with no last newline": lambda text: text.replace("\n", " \n\t").strip(),
    "single quotes": lambda text: text.replace('"', "'"),
    "letter case": lambda text: text.replace('"openai"', '"OpenAI"'),
    "trailing slash": lambda text: text.replace("/v1", "/v1/"),
}


@pytest.mark.parametrize("variant", AS_SAVED)
def test_a_file_works_however_it_was_saved(variant, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "lab-key")
    with Provider("openai-chat") as provider:
        (path := tmp_path / "apollia.toml").write_bytes(
            AS_SAVED[variant](CONFIG.replace("URL", provider.url)).encode()
        )
        with Runtime(config=path) as runtime:
            response = runtime.blocking.chat("System", "Hi")
    assert (response.backend, response.usage.cost_usd) == ("lab", pytest.approx((100 + 7 * 2.5) / 1e6))
    assert provider.headers[0]["authorization"] == "Bearer lab-key"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("default_backend", "default", "default: Extra inputs"),
        ('["ollama"]', '"ollama"', "fallback: Input should be a valid list"),
        ('"openai"', '"mistral"', r"backends\.lab\.type: must be one of"),
        ('model = "qwen3"', "", r"backends\.lab\.model"),
        ('api_key_env = "LAB_KEY"', 'apikey = "sk-secret"', r"backends\.lab\.apikey: Extra"),
        ('api_key_env = "LAB_KEY"', 'api_key = "${LAB_KEY}"', "api_key_env"),
        ('api_key_env = "LAB_KEY"', "timeout = -1", r"backends\.lab\.timeout"),
        ('"LAB_KEY"', '"sk-secret"', "not the key itself"),
        ("URL/v1", "localhost:8000", r"backends\.lab\.base_url"),
        ("input_per_mtok", "input", r"backends\.lab\.price\.input_per_mtok"),
        ('"qwen3"', "“qwen3”", "not valid TOML.*line 7"),
    ],
)
def test_a_mistake_is_named_by_file_and_key(old, new, cause, tmp_path):
    content = CONFIG.replace(old, new).replace("URL", "http://127.0.0.1:1")
    (path := tmp_path / "apollia.toml").write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=rf"apollia\.toml: .*{cause}") as raised:
        Runtime(config=path)
    assert "sk-secret" not in str(raised.value) and raised.value.__context__ is None


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding, tmp_path):
    (path := tmp_path / "apollia.toml").write_text(CONFIG, encoding=encoding)
    with pytest.raises(ValueError, match="save it as UTF-8"):
        Runtime(config=path)


def test_paths_are_relative_to_the_file(tmp_path):
    content = 'model = "models/a.gguf"\nembedding_model = "owner/repo:F16"\nprefix_cache_dir = "cache"'
    (path := tmp_path / "apollia.toml").write_text(content)
    settings = load_config(path)
    assert (settings["model"], settings["engine"]["prefix_cache_dir"]) == (
        tmp_path / "models/a.gguf",
        tmp_path / "cache",
    )
    assert settings["embedding_model"] == "owner/repo:F16"


def test_arguments_win_over_the_file(tmp_path):
    (path := tmp_path / "apollia.toml").write_text(
        CONFIG.replace("URL", "http://127.0.0.1:1"), encoding="utf-8"
    )
    with Runtime(
        config=path, backends={"mine": ScriptedBackend(["Mine."])}, default_backend="mine"
    ) as runtime:
        assert runtime.blocking.chat("System", "Hi").content == "Mine."
