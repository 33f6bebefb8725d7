"""Streaming prepared shards to one training worker, through Ray Data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from upath import UPath

from pipeline.data import tasks
from pipeline.data.shards import Piece, Rows, read_piece

# Rows times fields: about 120 MB. A worker holds the window in use and the next.
WINDOW_CELLS = 2**24


def stream_rows(prepared: UPath, fields: int, pieces: Sequence[Piece]) -> Iterator[Rows]:
    """Each window is read to its end while the one before is consumed.

    One long stream would not do: while Ray Data waits for its consumer, its scheduler spins, and
    takes the interpreter from the training loop.
    """

    def read(window: Sequence[Piece]) -> list[pa.Table]:
        return list(tasks.blocks(window, lambda piece: [read_piece(prepared, piece).to_table()], background=True))

    with ThreadPoolExecutor(1) as pool:
        reads = (pool.submit(read, window) for window in _windows(pieces, WINDOW_CELLS // fields))
        ahead = next(reads, None)
        while ahead:
            tables, ahead = ahead.result(), next(reads, None)
            yield from map(Rows.from_table, tables)


def _windows(pieces: Sequence[Piece], size: int) -> Iterator[Sequence[Piece]]:
    start = rows = 0
    for stop, piece in enumerate(pieces, 1):
        rows += len(piece)
        if rows >= size or stop == len(pieces):
            yield pieces[start:stop]
            start, rows = stop, 0
