"""A folder of safetensors and the JSON files that describe them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy bfloat16, which most checkpoints use.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from apollia_core.errors import ModelLoadError

Weights = NDArray[Any]


@dataclass(frozen=True)
class Tensor:
    """Read only when asked, so that conversion holds one tensor in memory at a time."""

    shape: tuple[int, ...]
    read: Callable[[], Weights]

    def rows(self, start: int, count: int) -> Tensor:
        return Tensor(
            (min(count, self.shape[0] - start), *self.shape[1:]), lambda: self.read()[start:][:count]
        )


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = self.settings("config.json")

    def settings(self, name: str) -> Any:
        """The content of a JSON file, or an empty dict if the model has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
        except ValueError as error:
            raise ModelLoadError(f"{path} is damaged: {error}") from error

    def tensors(self) -> dict[str, Tensor]:
        shards = set(self.settings("model.safetensors.index.json").get("weight_map", {}).values())
        tensors: dict[str, Tensor] = {}
        for shard in sorted(shards or {"model.safetensors"}):
            tensors |= _tensors_in(self.folder / shard)
        return tensors


def _tensors_in(path: Path) -> dict[str, Tensor]:
    def tensor(name: str, shape: list[int]) -> Tensor:
        def read() -> Weights:
            with safe_open(path, "numpy") as file:
                return np.asarray(file.get_tensor(name))

        return Tensor(tuple(shape), read)

    try:
        with safe_open(path, "numpy") as file:
            return {name: tensor(name, file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ModelLoadError(f"{path} is damaged: {error}") from error
