# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False, binding=False
# cython: always_allow_keywords=False
"""Splits a model's output into text, reasoning and calls, walking the states of its dialect.

No decision depends on where a chunk ends: a step that lacks the bytes to decide waits for them.
Bytes are read once, or twice if they were held as a possible call and turn out to be prose.
"""

cimport cython
from cpython.mem cimport PyMem_Free
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.string cimport memmove

from apollia_core.toolcalls.buffer cimport append, is_alphanumeric, is_space, put, whole_characters
from apollia_core.toolcalls.events cimport Event, emit, set_text, take
from apollia_core.toolcalls.literals cimport BARE_KEYS, DONE, FAILED, PYTHON_CALL, STRICT_JSON
from apollia_core.toolcalls.states cimport (
    FIELDS, GAP, HEADER, ID, IS_STRING, JSON, JSON_KEY, JSON_NAME, JSON_UNUSED, KEY, KEYWORDS, MARKUP, NAME,
    NO_MATCH, NONE, PARTIAL, RAW, REASONING, SKIP, TEXT, machine_for, match
)

import json
import re

from apollia_core.schemas.types import parameter_types, schemas_by_name

MAX_CALL_BYTES = MAX_BYTES
cdef object RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]*)")
cdef frozenset ONLY_STRING = frozenset({"string"})
cdef frozenset NEVER_STRING = frozenset({"integer", "number", "boolean", "null", "array", "object"})


@cython.final
@cython.no_gc
cdef class ToolCallParser:
    """Parses one reply. `tools` gives the types of arguments in dialects that do not quote strings."""

    def __cinit__(self, dialect, tools=None, *, bint reasoning_open=False):
        self.machine = machine_for(dialect)
        self.state = self.machine.reasoning if reasoning_open else self.machine.start
        self.scanner = Scanner.__new__(Scanner)
        self.outbox = Outbox.__new__(Outbox)
        self.unsure_from = -1
        if tools is not None and not self.machine.quotes_strings:
            self.schemas = schemas_by_name(tools)

    def __dealloc__(self):
        PyMem_Free(self.input.data)
        PyMem_Free(self.json.data)

    def feed(self, chunk, /):
        """Take the next bytes or text, and return the events that they settle."""
        cdef const char* text
        cdef Py_ssize_t size, settled
        if self.is_closed:
            raise ValueError("the parser is closed")
        if isinstance(chunk, str):
            text = PyUnicode_AsUTF8AndSize(chunk, &size)
        else:
            if not isinstance(chunk, bytes):
                chunk = memoryview(chunk).tobytes()
            text, size = <bytes>chunk, len(<bytes>chunk)
        if self.is_overflowed:
            return []
        if self.input.size:
            append(&self.input, text, size)
            self._run()
            settled = self._drop_settled()
            if settled:
                memmove(self.input.data, self.input.data + settled, self.input.size)
        else:
            self._run_in_place(chunk, text, size)
        return take(self.outbox)

    def close(self):
        """End the output, and return what was held back."""
        if not self.is_closed:
            self.is_closed = True
            self._run()
            while not self.is_overflowed and self._end():
                self._run()
        return take(self.outbox)

    cdef int _run_in_place(self, object chunk, const char* text, Py_ssize_t size) except -1:
        """With nothing left from earlier chunks, read this one where it is and copy only its open end."""
        cdef Buffer own = self.input
        cdef Py_ssize_t settled
        self.input, self.borrowed = Buffer(<byte*>text, size, 0), chunk
        try:
            self._run()
            settled = self._drop_settled()
            append(&own, text + settled, size - settled)
        except BaseException:
            self.is_closed = True  # The offsets no longer fit the input.
            raise
        finally:
            self.input, self.borrowed = own, None
        return 0

    cdef inline Py_ssize_t _drop_settled(self) noexcept:
        """Count offsets from the first byte that may be needed again, and return where that was."""
        if self.state.kind > GAP or self.outbox.held is not None:
            return 0
        cdef Py_ssize_t settled = self.mark if self.state.kind == GAP else self.pos
        self.input.size -= settled
        self.pos -= settled
        self.mark = 0
        return settled

    cdef int _run(self) except -1:
        cdef bint goes_on = True
        while goes_on and self.pos < self.input.size and not self.is_overflowed:
            if self.in_slot:
                if self.state.slot >= JSON:
                    goes_on = self._literal()
                else:
                    goes_on = self._raw() if self.state.slot == RAW else self._word()
            elif self.state.kind == MARKUP:
                goes_on = self._markup()
            elif self.state.kind == GAP:
                goes_on = self._gap()
            elif self.state.kind == HEADER:
                goes_on = self._header()
            elif self.state.kind == SKIP:
                goes_on = self._skip()
            else:
                goes_on = self._prose()
            if self.state.kind > GAP and self.pos - self.begin > MAX_BYTES:
                # Nothing says where such a call ends, so all that follows it is dropped too.
                self.is_overflowed, self.outbox.held = True, None
                self.reason = f"the call is larger than {MAX_BYTES} bytes"
                self.pos = self.begin + MAX_WORD_BYTES
                self.is_announced = False
                self._report()
        if self.is_announced:
            self._send_arguments(False)
        return 0

    cdef bint _end(self) except -1:
        """Settle the last state, and return whether that left bytes to read again."""
        cdef bint in_gap = self.state.kind == GAP
        self.pos = self.input.size
        if in_gap and self.state is self.machine.start:
            self._emit_text("text", self.mark, self.pos)
        elif self.outbox.held is not None and (in_gap or not self.state.unfinished):
            self.outbox.events = take(self.outbox) + self.outbox.held
        elif self.state.kind == SKIP:
            self._report()
        elif self.state.unfinished or self.in_slot or self.unsure_from >= 0 or (
            self.state.kind == HEADER and "to=" in self._decode(self.begin, self.pos)
        ):
            self._fail("the output ends inside the call")
            return True
        return False

    # Events

    cdef inline str _decode(self, Py_ssize_t start, Py_ssize_t end):
        return PyUnicode_DecodeUTF8(<const char*>self.input.data + start, end - start, "replace")

    cdef int _emit_text(self, str kind, Py_ssize_t start, Py_ssize_t end) except -1:
        if end > start:
            set_text(emit(self.outbox, kind), self.input.data + start, end - start, self.borrowed)
        return 0

    cdef int _announce(self) except -1:
        if self.name is not None and not self.is_announced:
            self.is_announced, self.unsure_from = True, -1
            emit(self.outbox, "call_start").name = self.name
        return 0

    cdef int _send_arguments(self, bint is_last) except -1:
        cdef Py_ssize_t end
        if self.json.size:
            end = self.json.size if is_last else whole_characters(self.json.data, 0, self.json.size)
            if end:
                set_text(emit(self.outbox, "arguments"), self.json.data, end, None)
                self.json.size -= end
                memmove(self.json.data, self.json.data + end, self.json.size)
        elif self.json_to > self.json_from:
            end = self.json_to if is_last else whole_characters(self.input.data, self.json_from, self.json_to)
            self._emit_text("arguments", self.json_from, end)
            self.json_from = end
        return 0

    cdef void _forget_call(self) noexcept:
        self.name = self.arguments = self.key = self.types = None
        self.is_announced = self.in_slot = False
        self.json.size = self.json_from = self.json_to = 0
        self.unsure_from = -1

    cdef int _complete(self) except -1:
        cdef Event event
        if self.arguments is None:
            self.arguments = {}
            append(&self.json, <const char*>b"{}", 2)
        elif self.key is not None:
            put(&self.json, c'}')
        self._send_arguments(True)
        event = emit(self.outbox, "call")
        event.name, event.values = self.name, self.arguments
        self._forget_call()
        self.begin, self.just_failed = self.pos, False
        return 0

    # Moving between states

    cdef int _enter(self, State state) except -1:
        if state.completes:
            if not self.is_announced:
                return self._fail("the call has no name")
            if self.pos - self.begin > MAX_BYTES:
                return 0
            self._complete()
        elif state.kind == GAP and self.unsure_from >= 0:
            return self._fail("an empty list")
        self.state, self.in_slot, self.mark = state, False, self.pos
        if state.slot == RAW:
            self._begin_raw()
        return 0

    cdef inline int _take(self, int edge) except -1:
        self.pos += self.state.markers[edge].size
        return self._enter(<State>self.state.targets[edge])

    cdef int _fail(self, str reason) except -1:
        cdef State state = self.state
        cdef bint in_literal = self.in_slot and state.slot >= JSON
        if self.outbox.held is not None:
            # A half-written draft may have swallowed the end of the reasoning.
            found = self.input.data[self.begin:self.pos].find(self.machine.reasoning_end)
            if found >= 0:
                self.pos = self.begin + found
            return self._release()
        if self.unsure_from >= 0:
            self.pos, self.state = self.unsure_from, self.machine.text
            self._forget_call()
            return 0
        if self.is_announced:
            self._send_arguments(True)
        # Stray markup after a broken call is part of the same fault.
        self.reason = None if self.just_failed and not (state.unfinished or self.in_slot) else reason
        self.skipper = Skipper(state, self.scanner if in_literal else None, self.machine.quotes_strings)
        self._forget_call()
        self.state = self.machine.skip
        return 0

    cdef int _release(self) except -1:
        """What was held was only reasoning."""
        self.outbox.held = None
        self._forget_call()
        self.pos = whole_characters(self.input.data, self.held_from, self.pos)
        self.state = self.machine.reasoning
        return self._emit_text("reasoning", self.held_from, self.pos)

    cdef int _report(self) except -1:
        cdef Event event
        if self.reason is not None:
            event = emit(self.outbox, "malformed")
            event.reason = self.reason
            set_text(event, self.input.data + self.begin, self.pos - self.begin, self.borrowed)
        self.begin, self.just_failed = self.pos, True
        return 0

    # One step in each kind of state. Each returns False when it needs more bytes.

    cdef inline int _match(self, State state, Py_ssize_t pos, bint is_final) noexcept:
        return match(state, self.input.data + pos, self.input.size - pos, is_final)

    cdef inline Py_ssize_t _after_space(self, Py_ssize_t pos) noexcept:
        while pos < self.input.size and is_space(self.input.data[pos]):
            pos += 1
        return pos

    cdef bint _prose(self) except -1:
        cdef State state = self.state
        cdef Py_ssize_t start = self.pos
        cdef Py_ssize_t pos = start
        cdef int edge = NO_MATCH
        while pos < self.input.size:
            edge = self._match(state, pos, self.is_closed)
            if edge != NO_MATCH:
                break
            pos += 1
        if edge == NO_MATCH and not self.is_closed:
            pos = whole_characters(self.input.data, start, pos)
        self._emit_text("text" if state.kind == TEXT else "reasoning", start, pos)
        self.pos = self.begin = pos
        if edge < 0:
            return False
        if state.kind == REASONING and (<State>state.targets[edge]).kind == MARKUP:
            self.outbox.held, self.held_from = [], pos
        self._take(edge)
        return True

    cdef bint _gap(self) except -1:
        cdef Py_ssize_t text_from
        cdef int edge
        self.pos = self._after_space(self.pos)
        if self.pos == self.input.size:
            return False
        edge = self._match(self.state, self.pos, self.is_closed)
        if edge == PARTIAL:
            return False
        self.begin = self.pos
        text_from = self.pos if self.state is self.machine.after_reasoning else self.mark
        if edge != NO_MATCH:
            if self.state.markers[edge].size == 1 and self.input.data[self.pos] in b"{[":
                self.unsure_from = text_from
            self._take(edge)
        elif self.outbox.held is not None:
            self._release()
        else:
            self.pos, self.state = text_from, self.machine.text
        return True

    cdef bint _markup(self) except -1:
        cdef int edge
        self.pos = self._after_space(self.pos)
        if self.pos == self.input.size:
            return False
        edge = self._match(self.state, self.pos, False)
        if edge == PARTIAL:
            return False
        if edge != NO_MATCH:
            self._take(edge)
        elif self.state.slot == NONE:
            self._fail("unexpected text in the call's markup")
        elif self.state.slot >= JSON:
            self._begin_literal(self.state.slot, self.input.data[self.pos])
        else:
            self.in_slot, self.mark = True, self.pos
        return True

    cdef bint _header(self) except -1:
        cdef int edge = NO_MATCH
        while edge == NO_MATCH and self.pos < self.input.size:
            if self.pos - self.mark > MAX_WORD_BYTES:
                self.just_failed = False
                self._fail("a message's header does not end")
                return True
            edge = self._match(self.state, self.pos, False)
            self.pos += edge == NO_MATCH
        if edge < 0:
            return False
        header = self._decode(self.begin, self.pos)
        self.pos += self.state.markers[edge].size
        recipient = RECIPIENT.search(header)
        if recipient is None:
            self._enter(self.machine.reasoning if "analysis" in header else self.machine.text)
            return True
        self._enter(self.machine.header_call)
        if recipient[1] and recipient[2]:
            self.name = recipient[2]
            self._announce()
        else:
            self._fail("the message is not addressed to a function")
        return True

    cdef bint _word(self) except -1:
        cdef Slot slot = self.state.slot
        cdef byte char_
        cdef int edge
        while True:
            if self.pos == self.input.size:
                return False
            if self.pos - self.mark > MAX_WORD_BYTES:
                self._fail(f"a name is longer than {MAX_WORD_BYTES} bytes")
                return True
            edge = self._match(self.state.after_slot, self.pos, False)
            if edge == PARTIAL:
                return False
            char_ = self.input.data[self.pos]
            if edge != NO_MATCH or char_ in b"\n<":
                break
            if slot != KEY and not (is_alphanumeric(char_) or char_ in b".-:/"):
                break
            self.pos += 1
        word = self._decode(self.mark, self.pos)
        if not word and slot != ID:
            self._fail("a name is missing")
            return True
        if slot == NAME:
            self.name = word
            if self.unsure_from < 0:
                self._announce()
        elif slot == KEY:
            self.key = word.strip()
        elif slot == IS_STRING:
            self.types = ONLY_STRING if word == "true" else NEVER_STRING
        self._enter(self.state.after_slot)
        return True

    cdef int _begin_literal(self, Slot slot, byte first) except -1:
        if slot == JSON_NAME and self.name is not None:
            return self._fail("the call has two names")
        if slot == JSON_NAME or slot == JSON_KEY:
            if first != c'"':
                return self._fail("expected a string")
        elif slot != JSON_UNUSED:
            if self.arguments is not None:
                return self._fail("the call has two sets of arguments")
            if first != (c'(' if slot == KEYWORDS else c'{'):
                return self._fail("the arguments are not an object")
        if slot == KEYWORDS or slot == FIELDS:
            self.scanner.begin(
                PYTHON_CALL if slot == KEYWORDS else BARE_KEYS, self.state.delimiter, &self.json
            )
        else:
            self.scanner.begin(STRICT_JSON, None, NULL)
        if slot == JSON:
            self.json_from = self.json_to = self.pos
            self._announce()
        self.in_slot = True
        return 0

    cdef bint _literal(self) except -1:
        cdef Slot slot = self.state.slot
        self.pos = self.scanner.scan(self.input.data, self.pos, self.input.size)
        if slot == JSON:
            self.json_to = self.pos
        elif slot == KEYWORDS and (self.scanner.has_keyword or self.scanner.step == DONE):
            self._announce()
        if self.scanner.step == FAILED:
            self._fail(self.scanner.error)
            return True
        if self.scanner.step != DONE:
            return False
        if slot <= FIELDS:
            self.arguments = self.scanner.value
        elif slot == JSON_NAME and self.scanner.value:
            self.name = self.scanner.value
            if self.unsure_from < 0 or self.arguments is not None:
                self._announce()
        self._enter(self.state.after_slot)
        return True

    cdef int _begin_raw(self) except -1:
        cdef bytes prefix = f"{', ' if self.arguments else '{'}{json.dumps(self.key)}: ".encode()
        if self.arguments is None:
            self.arguments = {}
        if self.types is None:
            self.types = parameter_types((self.schemas or {}).get(self.name, {}), self.key)
        append(&self.json, <const char*>prefix, len(prefix))
        self.raw = RawReader(self.state, self.types, self.scanner)
        self.in_slot, self.types = True, None
        return 0

    cdef bint _raw(self) except -1:
        self.pos = self.raw.read(self.input.data, self.pos, self.input.size, &self.json)
        if not self.raw.is_done:
            return False
        self.arguments[self.key] = self.raw.value
        self._enter(self.state.after_slot)
        return True

    cdef bint _skip(self) except -1:
        cdef Skipper skipper = self.skipper
        cdef State target
        self.pos = skipper.skip(self.state, self.input.data, self.pos, self.input.size)
        if skipper.edge >= 0:
            target = self.state.targets[skipper.edge]
            if target.unfinished or target.kind == HEADER:  # The marker starts the next call.
                self._report()
                self._take(skipper.edge)
            else:
                self._take(skipper.edge)
                self._report()
        elif skipper.is_balanced:
            self._report()
            self._enter(skipper.resume)
        return skipper.edge >= 0 or skipper.is_balanced
