"""Tables in a graph. They are written to a file beside it, a piece at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnx.external_data_helper import load_external_data_for_model

from pipeline.formats.matrices import PIECE_VALUES
from pipeline.serving.onnx.graph import Graph, Value
from pipeline.settings.export import TableType

DATA_FILE = "model.onnx.data"
# A smaller model is one file.
MAX_INLINE_BYTES = 2**30
# ONNX Runtime maps what is aligned so, on any system.
ALIGNMENT = 2**16


class Tables:
    def __init__(self, graph: Graph, stream: BinaryIO, kind: TableType) -> None:
        self._graph, self._stream, self._kind = graph, stream, kind

    def add(self, parts: Sequence[NDArray[np.float32]]) -> list[Value]:
        """One table of all their rows. In int8, each row has a scale that makes its largest value 127."""
        if self._kind != "int8":
            dtype = np.float16 if self._kind == "fp16" else np.float32
            return [self._write(piece.astype(dtype, copy=False) for piece in _pieces(parts))]
        values = self._write(np.rint(piece / _scales(piece)).astype(np.int8) for piece in _pieces(parts))
        return [values, self._write(map(_scales, _pieces(parts)))]

    def look_up(self, table: Sequence[Value], ids: Value) -> Value:
        g = self._graph
        rows, *scales = (g.Gather(part, ids) for part in table)
        rows = rows if self._kind == "fp32" else g.cast(rows, np.float32)
        return g.Mul(rows, *scales) if scales else rows

    def _write(self, pieces: Iterator[NDArray]) -> Value:
        stream, rows = self._stream, 0
        stream.write(bytes(-stream.tell() % ALIGNMENT))
        start = stream.tell()
        for piece in pieces:
            stream.write(piece.tobytes())
            rows += len(piece)
        tensor = self._graph.proto.initializer.add(
            name=(name := self._graph.new_name()),
            data_type=helper.np_dtype_to_tensor_dtype(piece.dtype),
            dims=[rows, piece.shape[1]],
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": DATA_FILE, "offset": start, "length": stream.tell() - start}.items():
            tensor.external_data.add(key=key, value=str(value))
        return name


@contextmanager
def tables_in(folder: Path, graph: Graph, kind: TableType) -> Iterator[Tables]:
    """In the end, small ones move into the graph."""
    with (path := folder / DATA_FILE).open("wb") as stream:
        yield Tables(graph, stream, kind)
    if path.stat().st_size + graph.model.ByteSize() <= MAX_INLINE_BYTES:
        load_external_data_for_model(graph.model, str(folder))
        path.unlink()


def _pieces(parts: Sequence[NDArray[np.float32]]) -> Iterator[NDArray[np.float32]]:
    for part in parts:
        step = max(PIECE_VALUES // part.shape[1], 1)
        yield from (part[start : start + step] for start in range(0, len(part), step))


def _scales(piece: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.abs(piece).max(axis=1, keepdims=True).clip(min=1e-30) / np.float32(127)
