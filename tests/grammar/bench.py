"""Walks grammars with no model."""

import numpy as np

from apollia_core.grammar.compiler import Grammars
from apollia_core.prompting.builder import Prompt
from apollia_core.toolcalls import DIALECTS
from apollia_core.types import Request, ToolSpec

HERMES = DIALECTS["hermes"]


def tool(name, **properties):
    return ToolSpec(name, "", {"type": "object", "properties": properties, "required": list(properties)})


class Bench:
    def __init__(self, vocabulary):
        self.vocabulary, self.grammars = vocabulary, Grammars(vocabulary)
        self.end = min(vocabulary.end_tokens)
        self.is_short = np.array(
            [len(p) < 3 and p.isascii() and not p.strip().isalpha() for p in vocabulary.pieces]
        )

    def start(self, dialect=HERMES, tools=(), prompt=None, **options):
        return self.grammars.constraint(
            Request([], tools=tools, **options), Prompt([], dialect, **prompt or {})
        )

    def tokens(self, text):
        vocabulary = self.vocabulary
        return [
            token
            for index, part in enumerate(vocabulary.marker_pattern.split(text))
            for token in (
                [vocabulary.markers[part].token] if index % 2 else vocabulary.tokenize_continuation(part)
            )
        ]

    def accepts(self, text, *args, **options):
        constraint = self.start(*args, **options)
        for token in self.tokens(text):
            if not constraint.allows(token):
                return False
            constraint.advance(token)
        return constraint.allows(self.end)

    def text(self, tokens):
        return b"".join(self.vocabulary.pieces[token] for token in tokens).decode()

    def fits(self, schema, text):
        return self.accepts(text, schema=schema)

    def wander(self, draw, constraint, endings=(), most=3000):
        """Any text that the grammar can finish. Short tokens that are no letters end it soonest."""
        pieces, tokens = self.vocabulary.pieces, []
        while not (constraint.allows(self.end) and (constraint.finished or draw.random() < 0.7)):
            assert len(tokens) < most, self.text(tokens)
            chosen = constraint.forced()
            for ending in () if chosen or draw.random() > 0.3 else map(self.tokens, endings):
                chosen = ending if constraint.allowed_prefix(ending) == len(ending) else chosen
            if not chosen:
                mask = np.unpackbits(np.frombuffer(constraint.repairs(), np.uint8), bitorder="little")
                mask = mask[: len(pieces)]
                mask[list(self.vocabulary.end_tokens)] = 0
                likely = np.flatnonzero(mask & self.is_short)
                chosen = [
                    int(draw.choice(likely if len(likely) and draw.random() < 0.8 else np.flatnonzero(mask)))
                ]
            for token in chosen:
                constraint.advance(token)
            tokens += chosen
        return self.text(tokens)
