"""Writes a Hugging Face tokenizer as the GGUF vocabulary that splits text in the same way."""

from __future__ import annotations

import base64
import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from apollia_core.models.checkpoint import Checkpoint

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has each way of splitting text built in, under a name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
}


@dataclass
class _Token:
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def check_vocabulary(checkpoint: Checkpoint) -> None:
    """Raises ValueError for a tokenizer that cannot be converted."""
    tokenizer = checkpoint.settings("tokenizer.json")
    if (kind := tokenizer["model"]["type"]) not in ("BPE", "WordPiece", "Unigram"):
        raise ValueError(f"the tokenizer {kind} is not supported")
    if kind == "BPE" and not tokenizer["model"].get("byte_fallback"):
        _splitter(tokenizer)


def write_vocabulary(checkpoint: Checkpoint, writer: gguf.GGUFWriter, *, padded_size: int = 0) -> int:
    """Returns the number of tokens, which is at least `padded_size`."""
    tokenizer = checkpoint.settings("tokenizer.json")
    if not tokenizer:
        raise KeyError("tokenizer.json")
    model = tokenizer["model"]
    byte_level = model["type"] == "BPE" and not model.get("byte_fallback")
    if byte_level:
        tokens = _byte_level(tokenizer, writer)
    elif model["type"] == "BPE":
        tokens = _sentencepiece(checkpoint, tokenizer, writer)
    elif model["type"] == "WordPiece":
        tokens = _wordpiece(tokenizer, writer)
    else:
        tokens = _unigram(tokenizer, writer)

    for added in tokenizer["added_tokens"]:
        if added["id"] not in tokens or tokens[added["id"]].kind != TokenType.UNKNOWN:
            kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
            tokens[added["id"]] = _Token(added["content"], kind)
    size = max(max(tokens) + 1, padded_size)
    listed = [tokens.get(index) or _Token(f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    writer.add_token_list([token.text for token in listed])
    writer.add_token_types([int(token.kind) for token in listed])
    writer.add_token_scores([token.score for token in listed])

    special = _special_vocabulary(checkpoint, size, with_merges=byte_level)
    special.chat_template = _template_files(checkpoint) or special.chat_template
    if byte_level:  # Unless told, llama.cpp guesses from the splitter whether text starts with this token.
        special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)
    return size


def _special_vocabulary(checkpoint: Checkpoint, size: int, *, with_merges: bool) -> gguf.SpecialVocab:
    """gguf opens the files itself and refuses a byte order mark, so it gets copies without one."""
    roles = ("bos", "eos", "unk", "sep", "pad", "mask")
    with TemporaryDirectory() as copies:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.json"):
            if (file := checkpoint.folder / name).is_file():
                Path(copies, name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        return gguf.SpecialVocab(copies, with_merges, special_token_types=roles, n_vocab=size)


def _template_files(checkpoint: Checkpoint) -> list[dict[str, str]]:
    """As in transformers, these replace any template in tokenizer_config.json."""
    files = {path.stem: path for path in checkpoint.folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = checkpoint.folder / "chat_template.jinja"
    return [
        {"name": name, "template": path.read_text("utf-8-sig")}
        for name, path in sorted(files.items())
        if path.is_file()
    ]


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normaliser or a pre-tokenizer, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _splitter(tokenizer: dict[str, Any]) -> str:
    steps = _steps(tokenizer["pre_tokenizer"])
    splitter = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    if splitter not in _SPLITTERS:
        raise ValueError(f"its tokenizer splits text in a way that is not supported: {splitter}")
    return _SPLITTERS[splitter]


def _byte_level(tokenizer: dict[str, Any], writer: gguf.GGUFWriter) -> dict[int, _Token]:
    writer.add_tokenizer_model("gpt2")
    name = _splitter(tokenizer)
    # Both split alike, but "llama-bpe" takes a word that is in the vocabulary whole, without merging.
    if name == "llama-bpe" and not tokenizer["model"].get("ignore_merges"):
        name = "dbrx"
    writer.add_tokenizer_pre(name)
    return {index: _Token(text) for text, index in tokenizer["model"]["vocab"].items()}


def _sentencepiece(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], writer: gguf.GGUFWriter
) -> dict[int, _Token]:
    # llama.cpp merges by the pieces' scores, which only the SentencePiece file has.
    try:
        pieces = SentencePieceProcessor(model_file=str(checkpoint.folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise ValueError(f"tokenizer.model is missing or damaged: {error}") from error
    writer.add_tokenizer_model("llama")
    steps = (*_steps(tokenizer["normalizer"]), *_steps(tokenizer["pre_tokenizer"]))
    # llama.cpp puts this space after every marker; the scheme "first" puts none after an opening marker.
    writer.add_add_space_prefix(
        any(step["type"] == "Prepend" or step.get("prepend_scheme") == "always" for step in steps)
    )
    tests = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.BYTE: pieces.is_byte,
        TokenType.UNUSED: pieces.is_unused,
    }
    return {
        index: _Token(
            pieces.id_to_piece(index),
            next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL),
            pieces.get_score(index),
        )
        for index in range(len(pieces))
    }


def _wordpiece(tokenizer: dict[str, Any], writer: gguf.GGUFWriter) -> dict[int, _Token]:
    writer.add_tokenizer_model("bert")
    normaliser = tokenizer["normalizer"]
    lowercase, strip_accents = normaliser["lowercase"], normaliser["strip_accents"]
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", lowercase if strip_accents is None else strip_accents
    )
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    return {
        index: _Token(text[2:] if text.startswith("##") else f"▁{text}")
        for text, index in tokenizer["model"]["vocab"].items()
    }


def _unigram(tokenizer: dict[str, Any], writer: gguf.GGUFWriter) -> dict[int, _Token]:
    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    for step in _steps(tokenizer["normalizer"]):
        if step["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))
    model = tokenizer["model"]
    tokens = {index: _Token(text, score=float(score)) for index, (text, score) in enumerate(model["vocab"])}
    tokens[model["unk_id"]].kind = TokenType.UNKNOWN
    return tokens
