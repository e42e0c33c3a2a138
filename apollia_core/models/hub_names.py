"""A model on Hugging Face, in each of the ways that people paste it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

_HOST = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:tree|blob|resolve)/(?P<branch>[\w.%-]+))?"
    r"(?:@(?P<early>[\w.%-]+))?"
    r"(?:/(?P<file>(?:\w[\w.%+ -]*/)*\w[\w.%+ -]*\.(?i:gguf)))?/?"
    r"(?::(?P<quantisation>\w[\w-]*))?"
    r"(?:@(?P<late>[\w./%-]+))?",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class HubName:
    repository: str
    revision: str | None = None
    file: str | None = None
    quantisation: str | None = None

    @classmethod
    def parse(cls, text: str) -> HubName | None:
        if host := _HOST.match(text):
            text = re.sub("[?#].*", "", text[host.end() :])
        found = _NAME.fullmatch(text)
        if (
            not found
            or found["repository"].lower().endswith(".gguf")
            or (found["file"] and found["quantisation"])
        ):
            return None
        revision = unquote(found["branch"] or found["early"] or found["late"] or "main")
        quantisation = (found["quantisation"] or "latest").upper()  # That is Ollama's word for the default.
        return cls(
            found["repository"],
            None if revision == "main" else revision,
            found["file"] and unquote(found["file"]),
            None if quantisation == "LATEST" else quantisation,
        )

    @property
    def folders(self) -> tuple[str, str]:
        """Its place in the cache."""
        owner, name = self.repository.lower().split("/")
        return owner, f"{name}@{quote(self.revision, safe='')}" if self.revision else name

    @property
    def label(self) -> str | None:
        """Which of the repository's models it is."""
        return quote(self.file, safe="") if self.file else self.quantisation
