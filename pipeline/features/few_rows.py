"""Reading a few rows, whose time goes into Arrow's calls and not its loops. Columns of one type share those calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.errors import CellError
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells

FEW_ROWS = 512


@dataclass(frozen=True, kw_only=True)
class _Share(Cells):
    """One of several columns that were read end to end. It lists a value for each row, distinct or not."""

    all_keys: Callable[[], NDArray[np.int64]]
    all_numbers: Callable[[], tuple[NDArray[np.float64], NDArray[np.bool_]]]
    all_rounded: Callable[[], NDArray[np.bool_]]
    among_all: NDArray

    def keys(self) -> NDArray[np.int64]:
        return self.all_keys()[self.among_all]

    def is_rounded(self) -> NDArray[np.bool_]:
        return self.all_rounded()[self.among_all]

    def numbers_and_text(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        numbers, is_text = self.all_numbers()
        return numbers[self.among_all], is_text[self.among_all]


def read_together(table: pa.Table, names: Sequence[str], form: CellFormat) -> dict[str, Cells]:
    """Those of the columns that gain from it."""
    if not 0 < len(table) <= FEW_ROWS:
        return {}
    by_type: dict[tuple[str, str | None], dict[str, pa.ChunkedArray]] = defaultdict(dict)
    apart = {*form.padded, *form.zonings, *form.vectors}
    for name in (name for name in names if not form.has_items(name) and name not in apart):
        column = table[name]
        # An extension type need not be hashable.
        by_type[str(column.type), form.source_types.get(name)][name] = column
    shares: dict[str, Cells] = {}
    for columns in by_type.values():
        # Read alone, the column at fault is named.
        with suppress(CellError, pa.ArrowException):
            shares |= _shares(columns, len(table), form)
    return shares


def _shares(columns: dict[str, pa.ChunkedArray], rows: int, form: CellFormat) -> dict[str, Cells]:
    joined = pa.chunked_array([chunk for column in columns.values() for chunk in column.chunks])
    # Under the name of any, since they are all read alike.
    whole = Cells.read(next(iter(columns)), joined, form)
    values, positions = whole.to_array(), np.arange(rows)
    keys, numbers, rounded = cache(whole.keys), cache(whole.numbers_and_text), cache(whole.is_rounded)
    return {
        name: _Share(
            name,
            form,
            values.slice(index * rows, rows),
            positions,
            all_keys=keys,
            all_numbers=numbers,
            all_rounded=rounded,
            among_all=among,
        )
        for index, (name, among) in enumerate(zip(columns, whole.positions.reshape(-1, rows), strict=True))
    }
