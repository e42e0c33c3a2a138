"""Turns a model reference into a GGUF file on disk."""

from apollia_core.models.reference import resolve

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM3-3B"
DEFAULT_EMBEDDING_MODEL = "ibm-granite/granite-embedding-278m-multilingual"
DEFAULT_RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"

__all__ = ["DEFAULT_CHAT_MODEL", "DEFAULT_EMBEDDING_MODEL", "DEFAULT_RERANK_MODEL", "resolve"]
