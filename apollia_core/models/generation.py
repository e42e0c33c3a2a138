"""Writes what a checkpoint says about sampling and about ending a reply, under llama.cpp's own keys."""

from __future__ import annotations

from typing import Any

import gguf

from apollia_core.models.checkpoint import Checkpoint

_FILE = "generation_config.json"
_SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"
_SAMPLING = {
    "temperature": gguf.Keys.General.SAMPLING_TEMP,
    "top_p": gguf.Keys.General.SAMPLING_TOP_P,
    "min_p": gguf.Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": gguf.Keys.General.SAMPLING_PENALTY_REPEAT,
}
# GGUF has no list of end tokens. llama.cpp ends a reply at the token in any of these roles.
_ENDING_ROLES = (
    *(gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID),
    *(gguf.Keys.Tokenizer.FIM_PAD_ID, gguf.Keys.Tokenizer.FIM_REP_ID, gguf.Keys.Tokenizer.FIM_SEP_ID),
)


def write_generation(checkpoint: Checkpoint, writer: gguf.GGUFWriter, vocabulary_size: int) -> None:
    """Call after the vocabulary is written: its end tokens keep their roles."""
    settings = checkpoint.settings(_FILE)
    if not isinstance(settings, dict):
        raise ValueError(f"{_FILE} must hold a JSON object")
    _write_sampling(settings, writer)
    if suppressed := _token_ids(settings, "suppress_tokens", vocabulary_size):
        writer.add_array(_SUPPRESS_TOKENS, suppressed)
    source = checkpoint.config if settings.get("eos_token_id") is None else settings
    _write_end_tokens(_token_ids(source, "eos_token_id", vocabulary_size), writer)


def _write_sampling(settings: dict[str, Any], writer: gguf.GGUFWriter) -> None:
    # Greedy decoding is a choice only when it is spelt out: most files that omit do_sample choose nothing.
    if settings.get("do_sample") is False:
        settings = settings | {"temperature": 0}
    for name, key in _SAMPLING.items():
        if (value := _number(settings, name)) is not None:
            writer.add_float32(key, value)
    if (top_k := _number(settings, "top_k")) is not None:
        writer.add_sampling_top_k(int(top_k))


def _number(settings: dict[str, Any], name: str) -> float | None:
    value = settings.get(name)
    if value is None or (isinstance(value, int | float) and abs(value) < 2**31):
        return value
    raise ValueError(f"{name} in {_FILE} must be a number below 2**31, not {value!r}")


def _token_ids(settings: dict[str, Any], name: str, vocabulary_size: int) -> list[int]:
    value = settings.get(name)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ValueError(f"{name} must hold token ids, not {value!r}")
    # The model never writes a token outside its vocabulary, so such an id has no effect.
    return [token for token in dict.fromkeys(ids) if 0 <= token < vocabulary_size]


def _write_end_tokens(tokens: list[int], writer: gguf.GGUFWriter) -> None:
    written = writer.kv_data[0]
    known = {written[role].value for role in _ENDING_ROLES if role in written}
    free = [role for role in _ENDING_ROLES if role not in written]
    missing = [token for token in tokens if token not in known]
    if len(missing) > len(free):
        raise ValueError(
            f"it has {len(known) + len(missing)} end tokens, and a GGUF file can name {len(_ENDING_ROLES)}"
        )
    for role, token in zip(free, missing, strict=False):
        writer.add_uint32(role, token)
