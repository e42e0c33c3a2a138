# cython: language_level=3, auto_pickle=False
"""An automaton's nodes, laid out for the parser's inner loop. Built once per dialect and never changed."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free

from apollia_core.toolcalls.automaton import build
from apollia_core.toolcalls.dialects import find_dialect

cdef enum:
    MAX_MACHINES = 128

cdef dict machines = {}  # by name or by Dialect


cdef class State:
    def __dealloc__(self):
        PyMem_Free(self.markers)


cdef class Machine:
    pass


cdef State lay_out(object node, dict states):
    cdef State state
    cdef bytes text
    if node is None or node in states:
        return states.get(node)
    state = states[node] = State()
    state.kind, state.slot, state.depth = node.kind, node.slot, node.depth
    state.padded, state.unfinished, state.completes = node.padded, node.unfinished, node.completes
    state.delimiter = node.delimiter.encode()
    state.after_slot = lay_out(node.after_slot, states)
    state.resume = lay_out(node.resume, states)
    targets = {marker.encode(): target for marker, target in node.edges}
    state.texts = sorted(targets, key=len, reverse=True)
    state.targets = [lay_out(targets[text], states) for text in state.texts]
    state.markers = <Marker*>PyMem_Calloc(len(targets), sizeof(Marker))
    if state.markers == NULL:
        raise MemoryError()
    for text in state.texts:
        state.markers[state.count] = Marker(text, len(text))
        state.begins_marker[text[0]] = True
        state.count += 1
    return state


cdef Machine compiled(object dialect):
    cdef Machine machine = Machine()
    cdef dict states = {}
    automaton = build(dialect)
    machine.start = lay_out(automaton.start, states)
    machine.text = lay_out(automaton.text, states)
    machine.reasoning = lay_out(automaton.reasoning, states)
    machine.after_reasoning = lay_out(automaton.after_reasoning, states)
    machine.skip = lay_out(automaton.skip, states)
    machine.header_call = lay_out(automaton.header_call, states)
    machine.reasoning_end = dialect.reasoning[1].encode()
    machine.quotes_strings = not any([syntax.parameter for syntax in dialect.syntaxes])
    return machine


cdef Machine machine_for(object dialect):
    machine = machines.get(dialect)
    if machine is None:
        if len(machines) == MAX_MACHINES:
            machines.clear()
        machine = machines[dialect] = compiled(find_dialect(dialect))
    return machine
