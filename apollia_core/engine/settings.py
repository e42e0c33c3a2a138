"""The engine's settings: keywords of `Runtime`, and keys of its configuration file."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

if TYPE_CHECKING:
    from apollia_core.prompting.profiles import Profile
    from apollia_core.toolcalls import Dialect
    from apollia_core.types import Optimisations

PATHS = ("prefix_cache_dir", "projector", "lora")


class Settings(TypedDict, total=False):
    """One that is absent or None is chosen to suit the model and the machine."""

    context_length: int | None
    cache_tokens: int | None
    cache_type: Literal["f16", "q8_0"] | None
    threads: int | None
    gpu_layers: int | None
    prefix_cache_dir: str | PathLike[str] | None
    projector: str | PathLike[str] | None
    lora: str | PathLike[str] | None
    dialect: str | Dialect | None
    profile: str | Profile | None
    optimisations: Optimisations


def checked(*layers: Mapping[str, Any]) -> Settings:
    """The settings that were chosen. A later layer wins."""
    chosen = {name: value for layer in layers for name, value in layer.items() if value is not None}
    for name, value in chosen.items():
        if name not in Settings.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in ("context_length", "cache_tokens", "threads") and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if name == "cache_type" and value not in ("f16", "q8_0"):
            raise ValueError(f"{name} must be 'f16' or 'q8_0', got {value!r}")
        if name == "gpu_layers" and type(value) is not int:
            raise ValueError(f"{name} must be an integer, got {value!r}")
        if name in PATHS and not isinstance(value, str | PathLike):
            raise ValueError(f"{name} must be a path, got {value!r}")
    if (length := chosen.get("context_length", 0)) > (cache := chosen.get("cache_tokens", length)):
        raise ValueError(f"context_length={length} exceeds cache_tokens={cache}")
    return cast(Settings, chosen)
