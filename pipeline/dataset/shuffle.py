"""A shuffle through files, whose time is linear in the rows and whose memory is one shard's.

Each block of raw rows is shuffled and spilled in small chunks. A shard is then drawn from chunks
chosen at random across all the blocks, and shuffled again.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard, write_shard
from pipeline.dataset.splits import shuffled_order
from pipeline.formats.parquet import read_parquet

CHUNK_ROWS = 1024


class Chunk(NamedTuple):
    spill: str
    row_group: int


def spill(folder: UPath, rows: Rows, chosen: NDArray[np.intp], seed: int) -> Shard:
    shuffled = rows[chosen[shuffled_order(rows.row[chosen], seed)]]
    return write_shard(folder, shuffled, row_group_size=CHUNK_ROWS, compression=None)


def deal(spills: Sequence[Shard], shard_rows: int, seed: int) -> list[list[Chunk]]:
    """The chunks of each shard. Shards come out nearly equal, at no more than about `shard_rows`."""
    chunks, sizes = [], []
    for spilled in spills:
        for group, start in enumerate(range(0, spilled.rows, CHUNK_ROWS)):
            chunks.append(Chunk(spilled.name, group))
            sizes.append(min(CHUNK_ROWS, spilled.rows - start))
    order = np.random.default_rng(seed).permutation(len(chunks))
    ends = np.cumsum(np.array(sizes)[order])
    shard_of = (ends - 1) * -(-ends[-1] // shard_rows) // ends[-1]
    return [[chunks[index] for index in part] for part in np.split(order, np.flatnonzero(np.diff(shard_of)) + 1)]


def gather(folder: UPath, chunks: Sequence[Chunk], seed: int) -> Rows:
    tables = []
    for name, group in groupby(sorted(chunks), key=lambda chunk: chunk.spill):
        tables.append(read_parquet(folder / name, row_groups=[chunk.row_group for chunk in group]))
    rows = Rows.from_table(pa.concat_tables(tables))
    # A new order: in the spill's, a chunk's rows would stay neighbours.
    return rows[shuffled_order(rows.row, seed + 1)]
