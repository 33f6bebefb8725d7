"""Streaming prepared shards to one training worker, through Ray Data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata
from upath import UPath

from pipeline.data.rows import Rows
from pipeline.data.shards import Piece, read_piece

# Ids: about 120 MB. A worker holds the window in use and the next.
WINDOW_CELLS = 2**24


class _Pieces(Datasource):
    def __init__(self, prepared: UPath, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self._prepared, self._pieces = prepared, pieces

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read_piece, self._prepared, piece), unknown) for piece in self._pieces]


def stream_rows(prepared: UPath, ids_per_row: float, pieces: Sequence[Piece]) -> Iterator[Rows]:
    """Each window is read to its end while the one before is consumed.

    One long stream would not do: while Ray Data waits for its consumer, its scheduler spins, and
    takes the interpreter from the training loop.
    """
    windows = _windows(pieces, WINDOW_CELLS / ids_per_row)
    with ThreadPoolExecutor(1) as pool:
        # Ray Data takes seconds to start, which it does while these are consumed.
        first = pool.map(partial(read_piece, prepared), next(windows, ()))
        reads = (pool.submit(_read_window, prepared, window) for window in windows)
        ahead = next(reads, None)
        yield from first
        while ahead:
            tables, ahead = ahead.result(), next(reads, None)
            yield from map(Rows.from_table, tables)


def _read_window(prepared: UPath, pieces: Sequence[Piece]) -> list[pa.Table]:
    # One task at a time. It reserves no CPU, so it runs even when workers hold them all.
    options: dict[str, Any] = {"num_cpus": 0, "compute": TaskPoolStrategy(size=1)}
    stream = ray.data.read_datasource(_Pieces(prepared, pieces), override_num_blocks=len(pieces), **options)
    stream.context.enable_progress_bars = False
    stream.context.execution_options.preserve_order = True
    return list(stream.iter_batches(batch_size=None, batch_format="pyarrow"))


def _read_piece(prepared: UPath, piece: Piece) -> list[pa.Table]:
    return [read_piece(prepared, piece).to_table()]


def _windows(pieces: Sequence[Piece], size: float) -> Iterator[Sequence[Piece]]:
    start = rows = 0
    for stop, piece in enumerate(pieces, 1):
        rows += len(piece)
        if rows >= size or stop == len(pieces):
            yield pieces[start:stop]
            start, rows = stop, 0
