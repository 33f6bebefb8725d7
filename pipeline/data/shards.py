"""Files of prepared rows, and how they are dealt to workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from upath import UPath

from pipeline.data.rows import Rows
from pipeline.storage import read_parquet, write_parquet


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


def write_shard(folder: UPath, rows: Rows, row_group_size: int | None = None, compression: str | None = "lz4") -> Shard:
    # Named by content, so a retried task replaces its own file.
    shard = Shard(f"part-{rows.row.min():016x}.parquet", len(rows))
    options = {"row_group_size": row_group_size, "compression": compression, "write_statistics": False}
    write_parquet(folder / shard.name, rows.to_table(), **options)
    return shard


def read_piece(folder: UPath, piece: Piece) -> Rows:
    return piece.cut(Rows.from_table(read_parquet(folder / piece.split / piece.shard)))
