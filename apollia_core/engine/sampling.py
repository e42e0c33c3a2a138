"""Sampling settings that the user did not choose: the model's own, or else llama.cpp's cut-offs."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from apollia_core.libllama.model import Model
from apollia_core.types import Default, Sampling

_CUT_OFFS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
# Each with its key under `general.sampling`, and the values that make sense.
_IN_FILES = {
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", -1, math.inf),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repeat_penalty": ("penalty_repeat", 0.01, 100),
}


class SamplingDefaults:
    def __init__(self, model: Model) -> None:
        self._values: dict[str, Any] = dict(_CUT_OFFS)
        for name, (key, least, most) in _IN_FILES.items():
            with suppress(ValueError, OverflowError):
                if least <= (value := float(model.metadata(f"general.sampling.{key}") or "")) <= most:
                    self._values[name] = min(int(value), 2**31 - 1) if name == "top_k" else value

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in ({"temperature": 0.7} | self._values).items())

    def applied(self, sampling: Sampling) -> Sampling:
        is_open = {name: isinstance(getattr(sampling, name), Default | None) for name in self._values}
        return replace(sampling, **{name: value for name, value in self._values.items() if is_open[name]})
