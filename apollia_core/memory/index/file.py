"""The index on disk: a header, then the arrays as they lie in memory, with the rows last.

One checksum covers the header and one the arrays before the rows. Each row has its own, in its
record, so that a mapped index can check a row when it reads it.
"""

import math
import mmap
import os
import secrets
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from apollia_core.errors import CorruptFile
from apollia_core.memory.index.arguments import MAX_DIM, METRICS
from apollia_core.memory.index.arrays import ALIGNMENT, aligned_zeros
from apollia_core.memory.index.codec import Codec
from apollia_core.memory.index.graph import Graph, layer_shapes
from apollia_core.memory.index.table import Table

MAGIC = b"APOLLIAV"
VERSION = 1
# Magic, version, dimension, metric, slots, entry, checksum, and the default ef or 0.
HEADER = struct.Struct("<8sIIIIIQI80x")
HEADER_BYTES = HEADER.size + 8  # With its own checksum.


def _sections(codec: Codec, slots: int) -> list[tuple[tuple[int, ...], str]]:
    """The shape and type of the centre, the records, each layer and the rows."""
    return [
        (codec.centre.shape, "<f4"),
        ((slots, codec.record_bytes), "u1"),
        *((shape, "<u4") for shape in layer_shapes(slots)),
        ((slots, codec.row_bytes), "u1"),
    ]


def _padding(size: int) -> int:
    return -size % ALIGNMENT


def _sealed(header: bytes) -> bytes:
    return header + xxh3_64(header).digest()


def write(graph: Graph, path: Path) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new one."""
    table, codec = graph.table, graph.table.codec
    arrays: list[NDArray[Any]] = [codec.centre, table.records, *graph.layers, table.rows]
    parts: list[memoryview | bytes] = []
    for array, (shape, _) in zip(arrays, _sections(codec, table.used), strict=True):
        data = array[: shape[0]].data
        parts += [data, bytes(_padding(data.nbytes))]
    parts.pop()  # Padding after the rows would be under no checksum.
    checksum = xxh3_64()
    for part in parts[:-1]:
        checksum.update(part)
    metric = METRICS.index(codec.metric)
    header = HEADER.pack(
        MAGIC, VERSION, codec.dim, metric, table.used, graph.entry, checksum.intdigest(), graph.default_ef
    )

    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.writelines([_sealed(header), *parts])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read(path: Path, mapped: bool) -> Graph:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
            raise CorruptFile(f"{path} is not a vector index, or is truncated")
        _, version, dim, metric, slots, entry, checksum, default_ef = HEADER.unpack_from(header)
        if version != VERSION:
            raise CorruptFile(f"{path} has format version {version}; this release reads version {VERSION}")
        plausible = 1 <= dim <= MAX_DIM and metric < len(METRICS) and slots > 0
        if header != _sealed(header[: HEADER.size]) or not plausible:
            raise CorruptFile(f"{path} has a damaged header")

        codec = Codec(dim, METRICS[metric])
        sections, spans, end = _sections(codec, slots), [], HEADER_BYTES
        for shape, dtype in sections:
            start = end + _padding(end)
            end = start + math.prod(shape) * np.dtype(dtype).itemsize
            spans.append(slice(start, end))
        if (size := os.fstat(file.fileno()).st_size) != end:
            raise CorruptFile(f"{path} holds {size:,} bytes, not the {end:,} that its header describes")
        if mapped:  # A private mapping: changes to the index never reach the file.
            data = np.frombuffer(mmap.mmap(file.fileno(), end, access=mmap.ACCESS_COPY), np.uint8)
        else:
            data = aligned_zeros((end,), np.uint8)
            file.readinto(data[HEADER_BYTES:].data)

    if xxh3_64_intdigest(data[HEADER_BYTES : spans[-1].start].data) != checksum:
        raise CorruptFile(f"{path} is damaged: its graph does not match its checksum")
    centre, records, *layers, rows = (
        data[span].view(dtype).reshape(shape) for span, (shape, dtype) in zip(spans, sections, strict=True)
    )
    table = Table(codec)
    graph = Graph(table)
    table.restore(centre, records, rows)
    graph.restore(layers, entry)
    graph.set_default_ef(default_ef)
    if not mapped:
        table.verify()
    return graph
