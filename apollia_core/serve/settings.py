"""What a server is called, whom it answers, and how much it takes on."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from apollia_core.models import DEFAULT_EMBEDDING_MODEL, DEFAULT_RERANK_MODEL

Reference = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model_names: Sequence[str] = ()  # What clients may call the chat model. The first is listed.
    real_name: str | None = None  # what a reply names, if it was asked for by none of those
    embedding_names: Sequence[str] = ()
    rerank_names: Sequence[str] = ()
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_requests: int = 256  # being read, queued or running
    max_body_bytes: int = 8 * 2**20
    client_timeout_secs: float = 60  # to send headers, to send a body, and to take each piece of a reply
    keep_alive_secs: float = 10  # of silence in a stream, before a comment is sent

    def __post_init__(self) -> None:
        for name in ("model_names", "embedding_names", "rerank_names", "allowed_hosts", "allowed_origins"):
            if isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a list, not one str")
        for name in ("max_requests", "max_body_bytes", "client_timeout_secs", "keep_alive_secs"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)!r}")
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ValueError("the API key must be printable ASCII, with no space or line break")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+", host):
                raise ValueError(f"an allowed host is a name with no scheme, port or wildcard, got {host!r}")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/*A-Z\s]+", origin):
                raise ValueError(f"an allowed origin looks like 'http://localhost:3000', got {origin!r}")

    def named_after(
        self,
        model: Reference | None,
        embedding_model: Reference | None,
        rerank_model: Reference | None = None,
    ) -> Settings:
        """These settings, with the models also known by their references."""
        return replace(
            self,
            model_names=(*self.model_names, *(_names(model) if model else ())),
            real_name=_names(model)[0] if model else self.real_name,
            embedding_names=(*self.embedding_names, *_names(embedding_model or DEFAULT_EMBEDDING_MODEL)),
            rerank_names=(*self.rerank_names, *_names(rerank_model or DEFAULT_RERANK_MODEL)),
        )

    def served_by(self, backend: str) -> Settings:
        """These settings, with the chat model also known by its backend's name."""
        return replace(self, model_names=(*self.model_names, backend))

    @property
    def chat_model(self) -> str:
        return self.model_names[0]

    @property
    def embedding_model(self) -> str:
        return self.embedding_names[0] if self.embedding_names else "embedding"

    @property
    def rerank_model(self) -> str:
        return self.rerank_names[0] if self.rerank_names else "rerank"

    def names_chat_model(self, name: str | None) -> bool:
        """Any name does, as in llama-server, bar those of the other two models."""
        others = (self.embedding_model, self.rerank_model, *self.embedding_names, *self.rerank_names)
        return name in self.model_names or name not in others

    def answering_as(self, name: str | None) -> str:
        return self.real_name or (name if name and name in self.model_names else self.chat_model)


def _names(reference: Reference) -> list[str]:
    text = os.fspath(reference)
    if (path := Path(text).expanduser()).exists():  # A client is not told where the file is.
        return [path.resolve().name.removesuffix(".gguf"), path.name, text]
    return [text, text.partition(":")[0]]
