"""Turns a dialect's patterns into the states that the compiled parser walks.

Each syntax becomes a chain of nodes. Syntaxes that start alike are then merged by the subset
construction, so that the parser never has to go back and try another.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from enum import IntEnum

from apollia_core.toolcalls.dialects import Dialect, Syntax, markers, pieces


class Kind(IntEnum):
    """What a state does with bytes that match none of its markers. Mirrored in states.pxd."""

    TEXT = 0
    REASONING = 1
    GAP = 2  # skips whitespace; anything else is text
    MARKUP = 3  # skips whitespace; anything else is its slot, or an error
    HEADER = 4
    SKIP = 5  # drops the rest of a broken call


class Slot(IntEnum):
    """Mirrored in states.pxd."""

    NONE = 0
    NAME = 1
    ID = 2
    KEY = 3
    IS_STRING = 4
    RAW = 5
    JSON = 6
    KEYWORDS = 7
    FIELDS = 8
    JSON_NAME = 9
    JSON_KEY = 10
    JSON_UNUSED = 11


@dataclass(eq=False)
class Node:
    kind: Kind = Kind.MARKUP
    edges: list[tuple[str, Node]] = field(default_factory=list)
    slot: Slot = Slot.NONE
    after_slot: Node | None = None
    delimiter: str = ""  # the quote of FIELDS, or the closing tag of RAW
    padded: bool = False  # RAW: a newline at either end is markup
    unfinished: bool = False  # output that ends here was cut off
    completes: bool = False  # arriving here ends a call
    depth: int = 0  # brackets that the markup has opened
    resume: Node | None = None  # where to go on once a broken call's brackets balance


@dataclass
class Automaton:
    start: Node
    text: Node
    reasoning: Node
    after_reasoning: Node
    skip: Node
    header_call: Node


def build(dialect: Dialect) -> Automaton:
    start, text, reasoning = Node(Kind.GAP), Node(Kind.TEXT), Node(Kind.REASONING)
    after_reasoning, skip, header_call = Node(Kind.GAP), Node(Kind.SKIP), Node()
    gaps = [start, after_reasoning]
    if dialect.answer_header:
        header = Node(Kind.HEADER, [("<|message|>", text)])
        done = header_call.after_slot = Node(Kind.GAP, completes=True)
        header_call.slot, header_call.unfinished = Slot.JSON, True
        start.edges.append(("to=functions.", header))
        for node in (*gaps, done, text, reasoning, skip):
            node.edges += [(marker, header) for marker in ("<|start|>", "<|channel|>")]
            node.edges += [(marker, after_reasoning) for marker in ("<|end|>", "<|call|>", "<|return|>")]
    else:
        openings = [(syntax, _section(syntax, gaps, skip)) for syntax in dialect.syntaxes]
        for syntax, edges in openings:
            for node in gaps if syntax.is_bare else (*gaps, text, reasoning, skip):
                node.edges += edges
        start.edges.append((dialect.reasoning[0], reasoning))
        reasoning.edges.append((dialect.reasoning[1], after_reasoning))
    merged: dict[frozenset[Node], Node] = {}
    roots = (start, text, reasoning, after_reasoning, skip, header_call)
    return Automaton(*(_merge([root], merged) for root in roots))


def _literal(node: Node, literal: str, *, unfinished: bool = True) -> Node:
    for marker in markers(literal):
        following = Node(unfinished=unfinished, resume=node.resume if unfinished else None)
        node.edges.append((marker, following))
        node = following
    return node


def _slot(node: Node, slot: Slot, target: Node | None = None) -> Node:
    node.slot = slot
    node.after_slot = target or Node(unfinished=True, depth=node.depth, resume=node.resume)
    return node.after_slot


def _adopt(node: Node, other: Node) -> None:
    """Let `node` go on as `other` does."""
    node.edges += other.edges
    if other.slot:
        _slot(node, other.slot, other.after_slot)


def _section(syntax: Syntax, gaps: list[Node], skip: Node) -> list[tuple[str, Node]]:
    """Lay out one syntax, and return the edges that lead into it."""
    entry, call, after_call = Node(), Node(), Node()
    ending = markers(pieces(syntax.call)[-1][0])
    call.resume = None if ending else after_call
    done = _call(call, syntax)
    done.unfinished, done.completes, done.resume = False, True, None
    first = _literal(entry, syntax.open)
    _adopt(first, call)
    if syntax.separator is not None:
        _adopt(_literal(after_call, syntax.separator, unfinished=False), call)
    if closing := markers(syntax.close):
        closer = Node()
        end = _literal(closer, syntax.close, unfinished=False)
        _adopt(after_call, closer)
        if first is not entry:
            _adopt(first, closer)
        end.kind = Kind.GAP
        gaps.append(end)
        if len(closing[-1]) > 1:
            skip.edges.append((closing[-1], end))
    else:
        done.kind = after_call.kind = Kind.GAP
        gaps += [done, after_call]
    _adopt(done, after_call)
    if ending:
        skip.edges.append((ending[-1], after_call))
        skip.edges += [edge for edge in call.edges if len(edge[0]) > 1]
    return entry.edges


def _call(node: Node, syntax: Syntax) -> Node:
    for literal, slot in pieces(syntax.call):
        node = _literal(node, literal)
        if slot == "object":
            node = _object(node, syntax)
        elif slot == "parameters":
            _parameter(node, syntax.parameter)
        elif slot:
            node.delimiter = syntax.quote if slot == "fields" else ""
            node = _slot(node, Slot.ID if slot == "index" else Slot[slot.upper()])
    return node


def _parameter(between: Node, pattern: str) -> None:
    node = between
    *parts, (ending, _) = pieces(pattern)
    for literal, slot in parts:
        node = _literal(node, literal)
        if slot == "value":
            node.delimiter, node.padded = ending.strip(), literal.endswith("\n")
            _slot(node, Slot.RAW, between)
        else:
            node = _slot(node, Slot[slot.upper()])


def _object(node: Node, syntax: Syntax) -> Node:
    def inside() -> Node:
        return Node(unfinished=True, depth=1, resume=node.resume)

    def member(slot: Slot) -> Node:
        colon, value = inside(), inside()
        colon.edges.append((":", value))
        _slot(value, slot, after_value)
        return colon

    key, after_value, end = inside(), inside(), Node(unfinished=True)
    node.edges.append(("{", key))
    after_value.edges += [(",", key), ("}", end)]
    known = dict.fromkeys(("arguments", "parameters", syntax.arguments_key), Slot.JSON)
    known |= {"name": Slot.JSON_NAME, "type": Slot.JSON_UNUSED}
    key.edges += [(json.dumps(name), member(slot)) for name, slot in known.items()]
    if not syntax.is_bare:  # With no marker, any other key shows that this is a JSON answer.
        _slot(key, Slot.JSON_KEY, member(Slot.JSON_UNUSED))
    return end


def _merge(nodes: list[Node], merged: dict[frozenset[Node], Node]) -> Node:
    """The one state that stands for being in any of `nodes`."""
    if (known := merged.get(frozenset(nodes))) is not None:
        return known
    state = merged[frozenset(nodes)] = Node(
        min(node.kind for node in nodes),
        unfinished=any(node.unfinished for node in nodes),
        completes=any(node.completes for node in nodes),
        depth=nodes[0].depth,
    )
    targets: dict[str, list[Node]] = {}
    for node in nodes:
        for marker, target in node.edges:
            targets.setdefault(marker, []).append(target)
    state.edges = [(marker, _merge(group, merged)) for marker, group in targets.items()]
    if resumes := [node.resume for node in nodes if node.resume]:
        state.resume = _merge(resumes, merged)
    if slotted := [node for node in nodes if node.slot]:
        if len({(node.slot, node.delimiter, node.padded) for node in slotted}) > 1:
            raise ValueError("two syntaxes of a dialect start alike and then hold different slots")
        state.slot, state.delimiter, state.padded = slotted[0].slot, slotted[0].delimiter, slotted[0].padded
        state.after_slot = _merge([node.after_slot for node in slotted if node.after_slot], merged)
    return state
