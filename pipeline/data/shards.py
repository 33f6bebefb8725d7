"""Prepared rows: their Parquet form, and how shards are dealt to workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.storage import read_parquet, write_parquet


@dataclass(frozen=True)
class Rows:
    """Encoded rows. In Parquet each matrix is one fixed-width binary column, which decodes as a copy."""

    # Identifies the raw row, so that scores can be matched to it.
    row: NDArray[np.int64]
    label: NDArray[np.int8]
    # [rows, fields]: table rows, and the logarithm of how often training sees each.
    ids: NDArray[np.int32]
    log_counts: NDArray[np.float16]
    # [rows, numeric fields]
    values: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, index: slice | NDArray) -> "Rows":
        return Rows(*(array[index] for array in vars(self).values()))

    @classmethod
    def empty(cls, fields: int) -> "Rows":
        vectors = np.empty(0, np.int64), np.empty(0, np.int8)
        return cls(*vectors, *(np.empty((0, fields), dtype) for dtype in (np.int32, np.float16, np.float32)))

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def to_table(self) -> pa.Table:
        # Parquet has no zero-width column, so `values` is left out without numeric fields.
        matrices = {name: getattr(self, name) for name in ("ids", "log_counts", "values")}
        packed = {name: _pack(matrix) for name, matrix in matrices.items() if matrix.shape[1]}
        return pa.table({"row": self.row, "label": self.label, **packed})

    @classmethod
    def from_table(cls, table: pa.Table) -> "Rows":
        has_values = "values" in table.column_names
        return cls(
            table["row"].to_numpy(),
            table["label"].to_numpy(),
            _unpack(table["ids"], np.int32),
            _unpack(table["log_counts"], np.float16),
            _unpack(table["values"], np.float32) if has_values else np.empty((len(table), 0), np.float32),
        )


def _pack(matrix: NDArray) -> pa.Array:
    kind = pa.binary(matrix.shape[1] * matrix.itemsize)
    return pa.Array.from_buffers(kind, len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix))])


def _unpack(column: pa.ChunkedArray, dtype: type) -> NDArray:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    matrix = np.frombuffer(array.buffers()[1], np.uint8, (array.offset + len(array)) * array.type.byte_width)
    return matrix.reshape(-1, array.type.byte_width)[array.offset :].view(dtype)


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a shard, after shuffling it with `seed` if there is one."""

    split: str
    shard: str
    start: int
    stop: int
    seed: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, rows: Rows) -> Rows:
        if self.seed is None:
            return rows[self.start : self.stop]
        return rows[np.random.default_rng(self.seed).permutation(len(rows))[self.start : self.stop]]


def even_bounds(total: int, parts: int) -> list[int]:
    return [total * index // parts for index in range(parts + 1)]


def training_pieces(shards: Sequence[Shard], seed: int, epoch: int, rank: int, workers: int) -> list[Piece]:
    """A worker's equal run of the epoch's rows. Together the workers take each row once."""
    start, stop = even_bounds(sum(shard.rows for shard in shards), workers)[rank : rank + 2]
    pieces, offset = [], 0
    for index in np.random.default_rng([seed, epoch]).permutation(len(shards)).tolist():
        shard = shards[index]
        first, last = max(start - offset, 0), min(stop - offset, shard.rows)
        if first < last:
            pieces.append(Piece("train", shard.name, first, last, (seed, epoch, index)))
        offset += shard.rows
    return pieces


def scoring_rounds(split: str, shards: Sequence[Shard], rank: int, workers: int) -> Iterator[tuple[Piece | None, int]]:
    """Whole shards, one per worker and round: this worker's, if any, and the round's largest size."""
    by_size = sorted(shards, key=lambda shard: -shard.rows)
    for start in range(0, len(by_size), workers):
        dealt = by_size[start : start + workers]
        yield Piece(split, dealt[rank].name, 0, dealt[rank].rows) if rank < len(dealt) else None, dealt[0].rows


def write_shard(folder: UPath, rows: Rows, row_group_size: int | None = None) -> Shard:
    # Named by content, so a retried task replaces its own file.
    shard = Shard(f"part-{rows.row.min():016x}.parquet", len(rows))
    write_parquet(folder / shard.name, rows.to_table(), row_group_size=row_group_size, write_statistics=False)
    return shard


def read_piece(folder: UPath, piece: Piece) -> Rows:
    return piece.cut(Rows.from_table(read_parquet(folder / piece.split / piece.shard)))
