"""The prepared shards as a Ray dataset, and a worker's stream of its own rows from it.

A worker does not take a `streaming_split`, which deals rows by who asks first and drops the odd ones. It names
its slices in the dataset's context, so that a run repeats exactly and resumes at any row.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import DataIterator, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.errors import Damaged
from pipeline.runtime.filesystem import arrow_filesystem
from pipeline.runtime.placement import READER_CPUS

# Ids. A worker holds the window in use and the next, of about 70 MB each.
WINDOW_CELLS = 2**24
_TASKS, _DAMAGE = "afnplus.slices", "damage"


class _Shards(Datasource):
    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: Any = None, data_context: Any = None
    ) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        reads = data_context and data_context.get_config(_TASKS)
        return [ReadTask(read, unknown) for read in reads or [list]]


def prepared_dataset() -> Dataset:
    dataset = ray.data.read_datasource(_Shards(), num_cpus=READER_CPUS, override_num_blocks=1)
    dataset.context.enable_progress_bars = False
    return dataset


def write_dataset(dataset: Dataset, folder: UPath) -> None:
    dataset.write_parquet(folder.path, filesystem=arrow_filesystem(folder), try_create_dir=False)


def started(dataset: DataIterator) -> DataIterator:
    """Reads nothing, which takes seconds the first time."""
    _read_window(dataset, UPath(), [], 1)
    return dataset


def stream_rows(
    dataset: DataIterator, folder: UPath, ids_per_row: float, readers: int, slices: Sequence[ShardSlice]
) -> Iterator[Rows]:
    """Each window is read to its end while the one before is consumed.

    One long stream would not do: while Ray Data waits for its consumer, its scheduler spins, and
    takes the interpreter from the training loop.
    """
    rows = WINDOW_CELLS / ids_per_row
    with ThreadPoolExecutor(1) as pool:
        reads = (pool.submit(_read_window, dataset, folder, window, rows / readers) for window in _runs(slices, rows))
        ahead = next(reads, None)
        while ahead:
            tables, ahead = ahead.result(), next(reads, None)
            yield from map(Rows.from_table, tables)


def _read_window(
    dataset: DataIterator, folder: UPath, slices: Sequence[ShardSlice], task_rows: float
) -> list[pa.Table]:
    context = dataset.get_context()
    context.execution_options.preserve_order = True
    context.set_config(_TASKS, [partial(_read, folder, run) for run in [*_runs(slices, task_rows)] or [[]]])
    tables: list[Any] = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))  # type: ignore[arg-type]
    for table in (table for table in tables if _DAMAGE in table.column_names):
        raise Damaged(*table[_DAMAGE].drop_null().to_pylist()[:3])
    if sum(map(len, tables)) != sum(map(len, slices)) and slices[0].place is None:
        raise RuntimeError("The prepared shards hold fewer rows than their manifest lists.")
    return tables


def _read(folder: UPath, slices: Sequence[ShardSlice]) -> Iterator[pa.Table]:
    try:
        # Ray Data gives all the blocks one schema, and training rows have no day.
        yield from (replace(read_slice(folder, part), day=None).to_table() for part in slices)
    except Damaged as damage:
        # Ray Data would pass on only the text of its traceback.
        yield pa.table({_DAMAGE: damage.args})


def _runs(slices: Sequence[ShardSlice], rows: float) -> Iterator[Sequence[ShardSlice]]:
    """Of about so many rows each."""
    start = total = 0
    for stop, part in enumerate(slices, 1):
        total += len(part)
        if total + len(part) / 2 >= rows or stop == len(slices):
            yield slices[start:stop]
            start, total = stop, 0
