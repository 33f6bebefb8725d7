"""A safetensors file of one float32 matrix, which need never be whole in a process's own memory."""

import json
import mmap
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.errors import Damaged
from pipeline.storage import is_local, make_folder, open_ranges

PIECE_VALUES = 2**22


class Matrix(NamedTuple):
    rows: int
    columns: int
    # Its rows, some at a time.
    pieces: Iterable[NDArray[np.float32]]


def write_matrix(path: UPath, name: str, matrix: Matrix) -> None:
    shape = matrix.rows, matrix.columns
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0] * shape[1]]}}).encode()
    # No row of 16 values then straddles a cache line.
    header += b" " * (-(8 + len(header)) % 64)
    make_folder(path.parent)
    with path.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for piece in matrix.pieces:
            stream.write(piece.tobytes())


def read_rows(path: UPath, first: int, stop: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Only these, as far as the matrix goes: in pieces, each with its first row's number."""
    with open_ranges(path) as stream:
        (rows, columns), step = (shape := _read_shape(stream, path)), max(PIECE_VALUES // shape[1], 1)
        stream.seek(stream.tell() + 4 * columns * min(first, rows))
        for start in range(first, min(rows, stop), step):
            count = min(step, min(rows, stop) - start)
            yield start, np.frombuffer(stream.read(4 * columns * count), np.float32).reshape(count, columns)


def open_matrix(path: UPath, most_copied: int) -> NDArray[np.float32]:
    """A local one of more values than that is mapped, so that all processes share its pages."""
    with open_ranges(path) as stream:
        rows, columns = shape = _read_shape(stream, path)
        if is_local(path) and rows * columns > most_copied:
            # Writable, as torch wants it, though nothing writes. So no memory need be set aside for it.
            mapped = mmap.mmap(stream.fileno(), 0, flags=mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
            return np.frombuffer(mapped, np.float32, offset=stream.tell()).reshape(shape)
        return np.frombuffer(bytearray(stream.read()), np.float32).reshape(shape)


def _read_shape(stream: IO[bytes], path: UPath) -> tuple[int, int]:
    """Leaves the stream at the first value."""
    size, length = path.stat().st_size, int.from_bytes(stream.read(8), "little")
    try:
        [(rows, columns)] = (entry["shape"] for entry in json.loads(stream.read(min(length, size))).values())
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Damaged(path) from error
    if 8 + length + 4 * rows * columns != size:
        raise Damaged(path)
    return rows, columns
