"""Reading a few rows, whose time goes into Arrow's calls and not its loops. Columns of one type share those calls."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.errors import CellError
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells

FEW_ROWS = 512


class _Joined:
    """Several columns that were read end to end."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    @cached_property
    def values(self) -> pa.Array:
        return self.cells.to_array()

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        return self.cells.row_keys()

    @cached_property
    def numbers_and_text(self) -> list[NDArray]:
        return [part[self.cells.positions] for part in self.cells.numbers_and_text()]

    @cached_property
    def is_rounded(self) -> NDArray[np.bool_]:
        return self.cells.is_rounded()[self.cells.positions]

    @cached_property
    def has_rounded(self) -> bool:
        return bool(self.is_rounded.any())


class _Share(Cells):
    """One of the joined columns. It lists a value for each row, distinct or not."""

    _joined: _Joined
    _rows: slice

    def __init__(self, name: str, form: CellFormat, positions: NDArray, joined: _Joined, rows: slice) -> None:
        vars(self).update(name=name, form=form, positions=positions, _joined=joined, _rows=rows)

    @property
    def distinct(self) -> pa.Array:
        return self._joined.values[self._rows]

    def of_rows(self, rows: NDArray[np.intp]) -> Cells:
        return _Share(self.name, self.form, self.positions[rows], self._joined, self._rows)

    def keys(self) -> NDArray[np.int64]:
        return self._joined.keys[self._rows]

    def is_rounded(self) -> NDArray[np.bool_]:
        return self._joined.is_rounded[self._rows]

    def refuse_rounded_ids(self) -> None:
        if self._joined.has_rounded:
            super().refuse_rounded_ids()

    def numbers_and_text(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        numbers, is_text = self._joined.numbers_and_text
        return numbers[self._rows], is_text[self._rows]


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
    chunks = pa.chunked_array([chunk for column in columns.values() for chunk in column.chunks])
    # Under the name of any, since they are all read alike.
    joined, positions = _Joined(Cells.read(next(iter(columns)), chunks, form)), np.arange(rows)
    return {
        name: _Share(name, form, positions, joined, slice(index * rows, (index + 1) * rows))
        for index, name in enumerate(columns)
    }
