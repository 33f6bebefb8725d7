"""The columns that a model needs, from any table in memory."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence, Set, Sized
from contextlib import suppress
from itertools import chain
from numbers import Integral, Real
from types import NoneType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, did_you_mean
from pipeline.readers.column_names import names_of

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


_UNCONVERTIBLE = pa.ArrowInvalid, pa.ArrowNotImplementedError, OverflowError, TypeError


class Frame(Protocol):
    """Whatever speaks Arrow's C stream interface, as Arrow, pandas, Polars and DuckDB do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


# Also columns by name, and rows that each have cells by name.
type RawRows = Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def select(frame: Any, names: Sequence[str]) -> pa.Table:
    """Column by column, so that one that is not needed need not convert. Without any, it still has its rows."""
    if isinstance(frame, list | tuple):
        return _from_records(frame, names)
    if isinstance(frame, Mapping):
        return _from_columns(frame, names)
    if _is_of("pandas", "DataFrame", frame):
        labels = _labels(frame.columns.tolist(), names)
        return _table({name: _from_pandas(name, frame[label]) for name, label in labels.items()}, len(frame))
    if _is_of("polars", "DataFrame", frame):
        labels = _labels(frame.columns, names)
        return _table({name: _from_polars(name, frame[label]) for name, label in labels.items()}, len(frame))
    if not isinstance(frame, pa.Table | pa.RecordBatch):
        frame = _from_stream(frame, names)
    return _table({name: frame[label] for name, label in _labels(frame.column_names, names).items()}, len(frame))


def labels_of(frame: Any) -> list[Any]:
    """Of its columns. A stream says nothing until it is read."""
    if isinstance(frame, list | tuple):
        for row in (row for row in frame if not isinstance(row, Mapping)):
            raise UserError(
                f"In a list of rows each must be a dict of cells by column, and one is {type(row).__name__}."
            )
        return list(dict.fromkeys(chain.from_iterable(frame)))
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame.column_names
    if _is_of("pandas", "DataFrame", frame) or _is_of("polars", "DataFrame", frame):
        return list(frame.columns)
    return list(frame) if isinstance(frame, Mapping) else []


def _table(columns: dict[str, Any], rows: int) -> pa.Table:
    return pa.table(columns) if columns else pa.table({"": pa.nulls(rows)}).select([])


def _from_records(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> pa.Table:
    """A cell that some rows leave out is missing there."""
    labels = _labels(labels_of(rows) if rows else names, names)
    return _table(
        {name: _from_cells(name, [row.get(label) for row in rows]) for name, label in labels.items()}, len(rows)
    )


def _from_columns(columns: Mapping[str, Any], names: Sequence[str]) -> pa.Table:
    labels, lengths = _labels(list(columns), names), {}
    for label in labels.values() or columns:
        if isinstance(columns[label], str | bytes | Mapping | Set) or not isinstance(columns[label], Sized):
            raise UserError(
                f"In a dict, each column is a list of cells, and {label!r} is none. One row goes in a list."
            )
        lengths[len(columns[label])] = label
    if len(lengths) > 1:
        raise UserError(
            f"The columns differ in length: {', '.join(f'{label!r} has {n:,}' for n, label in lengths.items())}."
        )
    return _table({name: _from_column(name, columns[label]) for name, label in labels.items()}, max(lengths, default=0))


def _from_column(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if _is_of("pandas", "Series", column):
        return _from_pandas(name, column)
    if _is_of("polars", "Series", column):
        return _from_polars(name, column)
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != object:
        with suppress(*_UNCONVERTIBLE):
            return pa.array(column, from_pandas=True)
    return _from_cells(name, list(column))


def _from_cells(name: str, cells: list[Any]) -> pa.Array:
    """Arrow would make one type of several, and so floats of long ids, or UTC of a time without a zone.

    As text, each means what it did.
    """
    cells = list(map(_plain_cell, cells))
    kinds, values = set(map(type, cells)) - {NoneType}, cells
    if dict in kinds:
        return pa.array([None if cell is None else {"text": str(cell)} for cell in cells])
    if is_list := bool(kinds) and kinds <= {list, np.ndarray}:
        lists = (cell for cell in cells if cell is not None)
        values = list(chain.from_iterable(cell if isinstance(cell, list) else _extremes(cell) for cell in lists))
        kinds = set(map(type, values)) - {NoneType}
    is_numbers = all(issubclass(kind, Real | np.bool_) for kind in kinds)
    with suppress(*_UNCONVERTIBLE):
        if kinds == {str} or (is_numbers and len(kinds) < 2):
            return pa.array(cells, from_pandas=True)
        if is_numbers and all(abs(int(value)) <= 2**53 for value in values if isinstance(value, Integral)):
            kind = np.int64 if all(issubclass(kind, Integral | np.bool_) for kind in kinds) else np.float64
            if is_list:
                return pa.array([None if cell is None else np.asarray(cell, kind) for cell in cells], from_pandas=True)
            return pa.array([None if cell is None else kind(cell) for cell in cells], from_pandas=True)
    try:
        return pa.array(list(map(_as_text, cells)))
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise UserError(f"Column {name!r} mixes lists with single values.") from error


def _is_of(library: str, kind: str, value: object) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _plain_cell(cell: Any) -> Any:
    """Any collection of items is a list."""
    if isinstance(cell, float):
        return None if cell != cell else cell
    if isinstance(cell, str | int | bytes | bytearray | memoryview | list | np.ndarray) or not isinstance(
        cell, Collection
    ):
        return cell
    return dict(cell) if isinstance(cell, Mapping) else cell.to_pylist() if isinstance(cell, pa.Array) else list(cell)


def _extremes(items: np.ndarray) -> Iterable[Any]:
    """Enough of them to tell their type and size."""
    if items.dtype.kind == "f":
        return items.ravel()[:1]
    return (items.min(), items.max()) if items.dtype.kind in "iu" and items.size else items


def _labels(labels: Sequence[Any], wanted: Sequence[str]) -> dict[str, Any]:
    names = names_of(labels, wanted)
    for name in wanted:
        if name not in names:
            raise UserError(f"The rows have no column {name!r}.{did_you_mean(name, names)}")
        if names.count(name) > 1:
            raise UserError(f"The rows have {names.count(name)} columns named {name!r}.")
    return {name: labels[names.index(name)] for name in wanted}


def _from_stream(frame: Any, names: Sequence[str]) -> pa.Table:
    kind = type(frame).__name__
    if not hasattr(frame, "__arrow_c_stream__"):
        raise UserError(
            f"Give an Arrow table or stream, a pandas or Polars frame, a dict of lists or a list of dicts, not {kind}."
        )
    try:
        reader = pa.RecordBatchReader.from_stream(frame)
        labels = list(_labels(reader.schema.names, names).values())
        schema = pa.schema(map(reader.schema.field, labels))
        return pa.Table.from_batches([batch.select(labels) for batch in reader], schema)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Arrow cannot read this {kind} as a table: {error}") from error


def _from_polars(name: str, column: pl.Series) -> pa.ChunkedArray:
    import polars as pl

    is_list = isinstance(column.dtype, pl.List | pl.Array)
    item = column.dtype.inner if isinstance(column.dtype, pl.List | pl.Array) else column.dtype
    if item in (pl.Int128, pl.UInt128):
        # Arrow has no such integers.
        column = column.cast(pl.List(pl.String) if is_list else pl.String)
    # Python's objects would arrive as their addresses.
    if item != pl.Object:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return pa.chunked_array(column)
    raise UserError(f"Column {name!r} has type {column.dtype}, and must hold ids, text, numbers or times.")


def _from_pandas(name: str, column: pd.Series) -> pa.Array:
    """Objects and categories may mix numbers and text, which Arrow refuses; as text they mean the same."""
    bare = column.values if isinstance(column.dtype, np.dtype) else column.array
    with suppress(*_UNCONVERTIBLE):
        return pa.array(bare, pa.string() if column.dtype == object else None, from_pandas=True)
    return _from_cells(name, column.astype(object).where(column.notna(), None).tolist())


def _as_text(value: object) -> object:
    if isinstance(value, list | np.ndarray):
        return [_as_text(item) for item in value]
    return value if isinstance(value, bytes | bytearray | memoryview | str | None) else str(value)
