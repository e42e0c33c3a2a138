"""Quantises a GGUF file."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.library import api, captured_errors

# The types that need no importance matrix.
QUANTISATIONS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def quantize(source: Path, target: Path, quantisation: str, *, requantise: bool = False) -> None:
    with captured_errors() as errors:
        params = api.llama_model_quantize_default_params()
        params.ftype = getattr(
            api, f"LLAMA_FTYPE_{'ALL' if quantisation == 'F32' else 'MOSTLY'}_{quantisation}"
        )
        params.pure = quantisation == "MXFP4_MOE"  # Otherwise only experts would get this format.
        params.allow_requantize = requantise
        params.max_buf_size = 256 << 20
        failed = api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params))
    if failed:
        raise ModelLoadError(f"cannot quantise to {quantisation} in {target.parent}: {'; '.join(errors)}")
