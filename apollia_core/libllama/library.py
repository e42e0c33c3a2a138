"""Starts libllama once, and sends its logs to the `apollia_core.llama` logger."""

from __future__ import annotations

import atexit
import ctypes
import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp

# The ctypes bindings are typed too loosely for strict checking to help.
api: Any = llama_cpp.llama_cpp

logger = logging.getLogger("apollia_core.llama")
logger.addHandler(logging.NullHandler())

_GGML_WARN, _GGML_ERROR = 3, 4
_LEVELS = {_GGML_WARN: logging.WARNING, _GGML_ERROR: logging.ERROR}
_captured = threading.local()


def _log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _GGML_ERROR and hasattr(_captured, "errors"):
        _captured.errors.append(line)
    if "n_ctx_seq" in line or "full-size SWA" in line:  # Both warn of what a shared cache needs.
        level = 0
    if line.strip("."):
        logger.log(_LEVELS.get(level, logging.DEBUG), "%s", line)


_log_callback = api.llama_log_callback(_log)


@functools.cache
def start() -> None:
    route_logs(api.llama_log_set)
    api.llama_backend_init()


def route_logs(set_logger: Any) -> None:
    set_logger(_log_callback, None)
    # A Python callback must not outlive the interpreter.
    atexit.register(set_logger, ctypes.cast(0, api.llama_log_callback), None)


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect what libllama logs as errors on this thread: its calls return no reason themselves."""
    start()
    _captured.errors = errors = list[str]()
    try:
        yield errors
    finally:
        del _captured.errors


def address_of(name: str) -> int:
    """The address of a function of libllama or ggml, for compiled code that is not linked to them."""
    return ctypes.cast(getattr(api._lib, name), ctypes.c_void_p).value or 0
