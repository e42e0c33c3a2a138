"""A loaded embedder or cross-encoder: how it wants its text, and how long text is cut into windows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from apollia_core.errors import ModelLoadError
from apollia_core.libllama.encoder import Encoder
from apollia_core.libllama.kernels import replaces_repacking
from apollia_core.libllama.model import Model
from apollia_core.libllama.trial import try_loading
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.models import embedding_keys

_MAX_WINDOW = 2048  # A window is evaluated in one pass, whose memory grows with the square of its length.
_CPU_BATCH_TOKENS = 256
_GPU_BATCH_TOKENS = 2048
_PASSAGE_CHARACTERS = 50_000  # Tokenised at once; the tokenizer takes hundreds of bytes for each.

_SEARCH = "Represent this sentence for searching relevant passages: "
_INSTRUCT = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
# (name, query prefix, document prefix), for the families whose prefixes are only in their model cards.
_PREFIXES = (
    (r"qwen3-embedding", _INSTRUCT, ""),
    (r"\be5\b.*instruct", _INSTRUCT + " ", ""),
    (r"\be5\b", "query: ", "passage: "),
    (r"nomic-embed-text", "search_query: ", "search_document: "),
    (r"embedding-?gemma", "task: search result | query: ", "title: none | text: "),
    (r"arctic-embed-.*v2", "query: ", ""),
    (r"bge-\w+-en|mxbai-embed-large|arctic-embed", _SEARCH, ""),
)


class EncoderModel:
    def __init__(
        self, path: Path, *, ranks: bool, threads: int, gpu_layers: int | None, own_kernels: bool
    ) -> None:
        repack = not (own_kernels and replaces_repacking(path, threads))
        try_loading(path)
        self._model = model = Model(path, gpu_layers=gpu_layers, repack=repack)
        try:
            own_window = int(model.metadata(embedding_keys.WINDOW) or _MAX_WINDOW)
            self.window = min(own_window, model.trained_context, _MAX_WINDOW)
            self.batch_tokens = _GPU_BATCH_TOKENS if model.on_gpu else _CPU_BATCH_TOKENS
            self.normalise = model.metadata(embedding_keys.NORMALISE) != "false"
            self.prefixes = _prefixes(model)
            self._vocabulary = Vocabulary(model)
            self._opening, self._closing = self._vocabulary.frame
            self._repeated = {
                kind: self._vocabulary.tokenize(prefix.rstrip()) for kind, prefix in self.prefixes.items()
            }
            self._room = self.window - len(self._opening) - len(self._closing)
            if self._room <= max(map(len, self._repeated.values())):
                raise ModelLoadError(f"{path} has a window of {self.window} tokens, which holds no text")
            # BERT has one separator between a query and a text, and RoBERTa two.
            self._separator = self._closing * (1 if model.metadata("tokenizer.ggml.model") == "bert" else 2)
            self._second_segment = int(model.metadata(embedding_keys.SECOND_SEGMENT) or 0)
            if 2 * self._second_segment not in (0, self._vocabulary.size):
                raise ModelLoadError(f"{path} has no tokens for a second segment at {self._second_segment}")
            max_tokens = max(self.window, self.batch_tokens)
            self.encoder = Encoder(
                model, max_tokens=max_tokens, threads=threads, own_kernels=own_kernels, ranks=ranks
            )
        except BaseException:
            model.close()
            raise

    def windows(self, text: str, kind: str) -> Iterator[tuple[list[int], int]]:
        """Consecutive windows that cover the text, each with its weight: the tokens that it adds."""
        tokens: list[int] = []
        prefix: list[int] = []  # The first window's is tokenised with the text, as the reference does.
        for passage in _passages(self.prefixes[kind] + text):
            tokens += self._vocabulary.tokenize(passage)
            while len(tokens) > (room := self._room - len(prefix)):
                yield [*self._opening, *prefix, *tokens[:room], *self._closing], room
                del tokens[:room]
                prefix = self._repeated[kind]
        window = [*self._opening, *prefix, *tokens, *self._closing]
        yield window or self._vocabulary.tokenize(" "), max(len(tokens), 1)

    def pair_head(self, query: str) -> list[int]:
        """What comes before the text in each of a cross-encoder's windows."""
        head, most = list(self._opening), (self._room - len(self._separator)) // 2
        for passage in _passages(query):
            if len(head := head + self._vocabulary.tokenize(passage)) > len(self._opening) + most:
                raise ValueError(f"the query is too long to rerank by: the most is {most} tokens")
        return head + self._separator

    def pair_windows(self, head: list[int], text: str) -> Iterator[list[int]]:
        """Windows that cover the text. They overlap, so that an answer is whole in one of them."""

        def window(tokens: list[int]) -> list[int]:
            return head + [token + self._second_segment for token in (*tokens, *self._closing)]

        room = self.window - len(head) - len(self._closing)
        tokens: list[int] = []
        for passage in _passages(text):
            tokens += self._vocabulary.tokenize(passage)
            while len(tokens) > room:
                yield window(tokens[:room])
                del tokens[: room - room // 8]
        yield window(tokens)

    def close(self) -> None:
        self.encoder.close()
        self._model.close()


def _prefixes(model: Model) -> dict[str, str]:
    query = model.metadata(embedding_keys.QUERY_PREFIX) or ""
    document = model.metadata(embedding_keys.DOCUMENT_PREFIX) or ""
    if not (query or document):
        name = re.sub("[ _]", "-", f"{model.metadata('general.name')}/{model.path.stem}".lower())
        query, document = next((row[1:] for row in _PREFIXES if re.search(row[0], name)), ("", ""))
    return {"query": query, "document": document}


def _passages(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _PASSAGE_CHARACTERS:
        limit = start + _PASSAGE_CHARACTERS
        space = text.rfind(" ", start + 1, limit)
        end = space if space > 0 else limit
        yield text[start:end]
        start = end
    yield text[start:]
