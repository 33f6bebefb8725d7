"""Prepared rows, and their form in Arrow and Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.evaluation.truth import Truth
from pipeline.features.encoder import Encoded
from pipeline.models.schema import Schema

MATRICES = {"ids": np.int32, "values": np.float32}


@dataclass(frozen=True)
class Rows:
    """In Parquet each matrix is one fixed-width binary column, which decodes as a copy."""

    # Identifies the raw row, so that scores can be matched to it.
    row: NDArray[np.int64]
    # As Truth has them.
    label: NDArray
    # [rows, fields of one id]: table rows.
    ids: NDArray[np.int32]
    # [rows, the schema's values]
    values: NDArray[np.float32]
    # With a mean of 1 in each split.
    weight: NDArray[np.float32] | None = None
    group: NDArray[np.int64] | None = None
    # For each list field, as `pack_items` makes them.
    lists: Sequence[pa.ListArray] = ()
    # Since 1970. Held-out rows have it, if the log has times.
    day: NDArray[np.int32] | None = None
    trials: NDArray[np.float64] | None = None
    # In a stream of whole groups: where each row's group ends.
    place: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, index: slice | NDArray[np.intp]) -> Rows:
        def pick(array: NDArray | pa.Array) -> NDArray | pa.Array:
            if isinstance(index, slice):
                return array[index]
            return array.take(index, axis=0) if isinstance(array, np.ndarray) else array.take(index)

        return Rows(**{name: pick(array) for name, array in self._arrays.items()}, lists=list(map(pick, self.lists)))

    @property
    def weights(self) -> NDArray[np.float32]:
        return np.ones(len(self), np.float32) if self.weight is None else self.weight

    @property
    def truth(self) -> Truth:
        return Truth(self.label, self.weights, self.trials, self.group)

    @property
    def _arrays(self) -> dict[str, NDArray]:
        return {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}

    @classmethod
    def of(cls, encoded: Encoded, row: NDArray, truth: Truth, is_weighted: bool) -> Rows:
        ids, values = np.ascontiguousarray(encoded.ids.T), np.ascontiguousarray(encoded.values.T)
        weight, lists = (
            truth.weights.astype(np.float32) if is_weighted else None,
            [pack_items(*own) for own in encoded.lists],
        )
        return cls(row, truth.labels, ids, values, weight, truth.groups, lists, trials=truth.trials)

    @classmethod
    def empty(cls, schema: Schema, labels: int = 1) -> Rows:
        ids, values = np.empty((0, len(schema.singles)), np.int32), np.empty((0, schema.value_count), np.float32)
        lists = [pack_items(np.empty(0, np.int32), np.empty(0, np.int32))] * len(schema.lists)
        return cls(np.empty(0, np.int64), np.empty((0, labels) if labels > 1 else 0), ids, values, lists=lists)

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._arrays}
        lists = zip(*(part.lists for part in parts), strict=True)
        return cls(**arrays, lists=list(map(pa.concat_arrays, lists)))

    def to_table(self) -> pa.Table:
        # Parquet has no zero-width column, so a matrix with no fields is left out.
        columns = {
            name: _pack(array) if array.ndim > 1 else array
            for name, array in self._arrays.items()
            if all(array.shape[1:])
        }
        return pa.table(columns | {f"list-{index}": items for index, items in enumerate(self.lists)})

    @classmethod
    def from_table(cls, table: pa.Table) -> Rows:
        columns = {name: _whole(table[name]) for name in table.column_names}
        lists = [columns.pop(name) for name in table.column_names if name.startswith("list-")]
        matrices = {
            name: _unpack(columns.pop(name), dtype) if name in columns else np.empty((len(table), 0), dtype)
            for name, dtype in MATRICES.items()
        }
        if pa.types.is_fixed_size_binary(columns["label"].type):
            matrices["label"] = _unpack(columns.pop("label"), np.float64)
        return cls(**{name: column.to_numpy() for name, column in columns.items()}, **matrices, lists=lists)


def pack_items(ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> pa.ListArray:
    # Under the name that Parquet gives a list's items, so that read and made lists have one type.
    kind = pa.list_(pa.field("element", pa.int32()))
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), ids, kind)


def unpack_items(lists: pa.ListArray) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The ids, and how many each row has."""
    return lists.flatten().to_numpy(), np.diff(lists.offsets.to_numpy())


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _pack(matrix: NDArray) -> pa.Array:
    kind = pa.binary(matrix.shape[1] * matrix.itemsize)
    return pa.Array.from_buffers(kind, len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix).view(np.uint8))])


def _unpack(array: pa.Array, dtype: type | np.dtype) -> NDArray:
    matrix = np.frombuffer(array.buffers()[1] or b"", np.uint8, (array.offset + len(array)) * array.type.byte_width)
    return matrix.reshape(-1, array.type.byte_width)[array.offset :].view(dtype)
