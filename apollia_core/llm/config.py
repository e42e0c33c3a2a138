"""The TOML file of `Runtime(config=...)`: the constructor's arguments, and a table per backend."""

from __future__ import annotations

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from apollia_core.backends import Anthropic, Backend, Ollama, OpenAI, Vertex
from apollia_core.engine.settings import PATHS, Settings, checked
from apollia_core.schemas.validation import describe_errors

_TYPES: dict[str, Any] = {kind.provider: kind for kind in (Anthropic, Ollama, OpenAI, Vertex)}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    model: str | None = None
    embedding_model: str | None = None
    rerank_model: str | None = None
    default_backend: str | None = None
    fallback: list[str] = []
    backends: dict[str, dict[str, Any]] = {}


def load_config(path: str | PathLike[str]) -> dict[str, Any]:
    """The file's settings, the engine's under "engine". A `ValueError` names the file and the key."""
    file = Path(path).expanduser()
    try:
        return _settings(tomllib.loads(file.read_text(encoding="utf-8-sig")), file.absolute().parent)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except ValidationError as error:
        problem = describe_errors(error)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"it is not valid TOML: {error}"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"{file}: {problem}")  # Out here it has no __context__, which could hold a key.


def _settings(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    engine = checked({key: document.pop(key, None) for key in Settings.__optional_keys__ - {"optimisations"}})
    settings: dict[str, Any] = dict(_File.model_validate(document), engine=engine)
    settings["backends"] = {name: _backend(name, table) for name, table in settings["backends"].items()}
    settings["engine"] |= {
        key: folder / Path(settings["engine"][key]).expanduser() for key in PATHS if key in engine
    }
    for key in ("model", "embedding_model", "rerank_model"):
        reference = settings[key]
        if reference and (
            reference.startswith(".") or reference.endswith(".gguf") or (folder / reference).exists()
        ):
            settings[key] = folder / Path(reference).expanduser()
    return settings


def _backend(name: str, table: dict[str, Any]) -> Backend:
    options = dict(table)
    kind = str(options.pop("type", name)).strip().lower()
    try:
        if kind not in _TYPES:
            raise ValueError(f"type: must be one of {', '.join(_TYPES)}")
        if str(options.get("api_key")).startswith("$"):
            raise ValueError("api_key: variables are not expanded; name the variable with api_key_env")
        backend: Backend = _TYPES[kind](options.pop("model", None), **options)
    except ValueError as error:
        raise ValueError(f"backends.{name}.{error}") from None
    return backend
