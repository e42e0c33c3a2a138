"""Loads the Python files named by `--tools` and `--agent`."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from apollia_core.harness.agents import manifest_of


def load_tools(path: Path) -> list[Any]:
    """What the file's `__all__` names, or else the public functions that it defines, `main` apart."""
    module = _import(path)
    if hasattr(module, "__all__"):
        return [getattr(module, name) for name in module.__all__]
    tools = [
        value
        for name, value in _defined_in(module).items()
        if inspect.isfunction(inspect.unwrap(value)) and not name.startswith("_") and name != "main"
    ]
    if not tools:
        raise ValueError(f"{path} defines no public function")
    return tools


def load_agent(path: Path) -> type:
    classes = {v for v in _defined_in(_import(path)).values() if isinstance(v, type) and manifest_of(v)}
    if len(classes) != 1:
        raise ValueError(f"{path} must define exactly one @agent class; it has {len(classes)}")
    return classes.pop()


def _defined_in(module: ModuleType) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__}


def _import(path: Path) -> ModuleType:
    path = path.resolve()
    # The file's own name could hide a module that is in use, as `json.py` would.
    name = f"apollia_user_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import its neighbours.
    loader.exec_module(module)
    return module
