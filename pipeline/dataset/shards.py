"""Files of prepared rows, and how they are dealt to workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.splits import GROUP_STREAM, uniform
from pipeline.features.histograms import run_starts
from pipeline.formats.migrations import migrated_shard
from pipeline.formats.parquet import read_parquet, write_parquet

Ranges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int


@dataclass(frozen=True)
class ShardSlice:
    """Rows `start` to `stop` of a shard, after shuffling it with `seed` if there is one."""

    split: str
    shard: str
    start: int
    stop: int
    seed: tuple[int, ...] | None = None
    # If groups are to stay whole: the place of its start in the stream. A group goes with its last row.
    place: int | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, rows: Rows) -> Rows:
        if self.place is not None:
            return self._cut_groups(rows, self.place - self.start)
        if self.seed is None:
            return rows[self.start : self.stop]
        return rows[np.random.default_rng(self.seed).permutation(len(rows))[self.start : self.stop]]

    def _cut_groups(self, rows: Rows, shift: int) -> Rows:
        order = ends = np.arange(len(rows))
        if self.seed is not None:
            assert rows.group is not None
            order = np.lexsort([rows.group, uniform(rows.group, *self.seed, GROUP_STREAM)])
            bounds = np.append(run_starts(rows.group[order]), len(rows))
            ends = (bounds[1:] - 1).repeat(np.diff(bounds))
        chosen = slice(*np.searchsorted(ends, [self.start, self.stop]))
        return replace(rows[order[chosen]], place=ends[chosen] + shift)


def even_bounds(total: int, parts: int) -> list[int]:
    return [total * index // parts for index in range(parts + 1)]


def slice_ranges(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Places `start` to `stop` of the ranges laid end to end."""
    return [
        (ranges[index][0] + first, ranges[index][0] + last)
        for index, first, last in _overlaps([b - a for a, b in ranges], start, stop)
    ]


def training_slices(
    shards: Sequence[Shard], seed: int, epoch: int, ranges: Ranges, split: str = "train"
) -> list[ShardSlice]:
    """Ranges of the epoch's order of rows, which depends on no number of workers."""
    order = np.random.default_rng([seed, epoch]).permutation(len(shards)).tolist()
    sizes = [shards[index].rows for index in order]
    return [
        ShardSlice(split, shards[order[place]].name, first, last, (seed, epoch, order[place]))
        for start, stop in ranges
        for place, first, last in _overlaps(sizes, start, stop)
    ]


def _overlaps(sizes: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Of parts laid end to end: each that reaches into `start` to `stop`, and from where to where in itself."""
    offset = 0
    for index, size in enumerate(sizes):
        first, last = max(start - offset, 0), min(stop - offset, size)
        if first < last:
            yield index, first, last
        offset += size


def scoring_rounds(
    split: str, shards: Sequence[Shard], rank: int, workers: int
) -> Iterator[tuple[ShardSlice | None, int]]:
    """Whole shards, one per worker and round: this worker's, if any, and the round's largest size."""
    by_size = sorted(shards, key=lambda shard: -shard.rows)
    for start in range(0, len(by_size), workers):
        dealt = by_size[start : start + workers]
        yield ShardSlice(split, dealt[rank].name, 0, dealt[rank].rows) if rank < len(dealt) else None, dealt[0].rows


def shard_name(rows: NDArray[np.int64]) -> str:
    """By content, so that a retried task replaces its own file."""
    return f"part-{rows.min():016x}.parquet"


def write_shard(folder: UPath, rows: Rows, row_group_size: int | None = None, compression: str | None = "lz4") -> Shard:
    shard = Shard(shard_name(rows.row), len(rows))
    write_parquet(folder / shard.name, rows.to_table(), row_group_size, compression=compression, write_statistics=False)
    return shard


def read_slice(folder: UPath, part: ShardSlice) -> Rows:
    return part.cut(Rows.from_table(migrated_shard(read_parquet(folder / part.split / part.shard))))
