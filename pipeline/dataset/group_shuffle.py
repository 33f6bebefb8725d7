"""A shuffle that keeps each group in one shard, wherever its rows lie in the files.

Each group draws a number from 0 to 1, and each shard takes a range of those. Spills are sorted by it. Where the shards
are many, spills are first merged by wider ranges, so that the reading stays linear in the rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard, write_shard
from pipeline.dataset.shuffle import CHUNK_ROWS
from pipeline.dataset.splits import GROUP_STREAM, uniform
from pipeline.dataset.staging import Tasks
from pipeline.errors import UserError
from pipeline.features.histograms import run_starts
from pipeline.formats.parquet import read_parquet
from pipeline.settings.data import MAX_GROUP_ROWS, DataSettings

# Of the ranges that one spill is read by.
MAX_RANGES = 64
type Range = tuple[float, float]


@dataclass(frozen=True)
class Spill(Shard):
    # The number of each row group's first row.
    firsts: Sequence[float] = ()
    # Below the folder of the spills.
    level: int = 0


def spill(folder: UPath, rows: Rows, seed: int, level: int = 0) -> Spill:
    assert rows.group is not None
    numbers = uniform(rows.group, seed, GROUP_STREAM)
    order = np.lexsort([rows.row, rows.group, numbers])
    shard = write_shard(folder / str(level), rows[order], row_group_size=CHUNK_ROWS, compression=None)
    return Spill(shard.name, shard.rows, numbers[order[::CHUNK_ROWS]].tolist(), level)


def shuffle(
    spills: Sequence[Spill], shard_rows: int, folders: tuple[UPath, UPath], data: DataSettings, run_tasks: Tasks
) -> Iterator[tuple[Shard, int]]:
    """From the first folder to the second. Gives each shard, and the rows of its largest group."""
    pending: dict[Range, Sequence[Spill]] = {(0.0, 1.0): spills}
    while pending:
        work = []
        for (low, high), own in pending.items():
            parts = -(-sum(one.rows for one in own) // shard_rows)
            batches = min(-(-parts // MAX_RANGES), len(own))
            for span in pairwise(np.linspace(low, high, min(parts, MAX_RANGES) + 1).tolist()):
                work += [(span, own[start::batches], batches == 1) for start in range(batches)]
        pending = {}
        for (span, *_), found in zip(work, run_tasks(work, _gather, folders, data), strict=True):
            if isinstance(found, Spill):
                pending[span] = [*pending.get(span, ()), found]
            elif found:
                yield found


def _gather(
    work: tuple[Range, Sequence[Spill], bool], folders: tuple[UPath, UPath], data: DataSettings
) -> Spill | tuple[Shard, int] | None:
    ((low, high), spills, is_last), tables = work, []
    for one in spills:
        first, stop = np.searchsorted(one.firsts, [low, high]).tolist()
        chunks = list(range(max(first - 1, 0), max(stop, 1)))
        table = read_parquet(folders[0] / str(one.level) / one.name, row_groups=chunks)
        numbers = uniform(table["group"].to_numpy(), data.seed, GROUP_STREAM)
        tables.append(table.filter((numbers >= low) & (numbers < high)))
    if not (table := pa.concat_tables(tables)):
        return None
    rows = Rows.from_table(table.sort_by([("group", "ascending"), ("row", "ascending")]))
    assert rows.group is not None
    if (largest := int(np.diff(run_starts(rows.group), append=len(rows)).max())) > MAX_GROUP_ROWS:
        raise UserError(
            f"Column {data.group!r} has a group of {largest:,} rows or more, and the limit is {MAX_GROUP_ROWS:,}."
        )
    return (
        (write_shard(folders[1], rows), largest) if is_last else spill(folders[0], rows, data.seed, spills[0].level + 1)
    )
