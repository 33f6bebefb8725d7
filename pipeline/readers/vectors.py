"""What a cell means as a vector: a list of numbers, or its text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import CellError
from pipeline.readers import arrays, values
from pipeline.settings.data import MAX_LIST_LENGTH

_ITEM = r"-?\d+\.\d*([eE][+-]?\d+)?"
# As pandas, NumPy, JSON and PostgreSQL write one.
VECTOR_TEXT = rf"^[\[({{]?\s*{_ITEM}([\s,|]+{_ITEM}){{3,}}\s*[\])}}]?$"


def read_vectors(name: str, column: pa.Array, separator: str) -> pa.LargeListArray:
    """Of float32, and null where a cell is missing or empty."""
    if pa.types.is_null(column.type) or column.is_null(nan_is_null=True).true_count == len(column):
        return pa.nulls(len(column), pa.large_list(pa.float32()))
    if not arrays.is_list(column.type):
        column = _split(values.as_text(column), separator)
    lengths, items = lengths_of(column), column.flatten()
    if lengths.max() > MAX_LIST_LENGTH:
        raise CellError(
            f"Column {name!r} holds a vector of {lengths.max():,} numbers, and the limit is {MAX_LIST_LENGTH:,}.",
            int(lengths.argmax()),
        )
    if not (pa.types.is_floating(items.type) or pa.types.is_integer(items.type)):
        items = items.cast(pa.int8()) if pa.types.is_boolean(items.type) else values.as_text(items)
        numbers, is_text = values.read_numbers(items)
        if is_text.any():
            row = int(lengths.cumsum().searchsorted(place := int(is_text.argmax()), "right"))
            raise CellError(
                f"Column {name!r} holds vectors, and {items[place].as_py()[:40]!r} in one is no number.", row
            )
        items = pa.array(numbers)
    offsets, is_empty = np.append(0, lengths.cumsum()), pa.array(lengths == 0)
    return pa.LargeListArray.from_arrays(offsets, items.cast(pa.float32(), safe=False), mask=is_empty)


def lengths_of(vectors: pa.Array) -> NDArray[np.int64]:
    return pc.list_value_length(vectors).fill_null(0).to_numpy().astype(np.int64)


def as_matrix(vectors: pa.Array, length: int) -> NDArray[np.float32]:
    """Of those that have that length, with NaN for all that is missing."""
    matrix, fits = np.full((len(vectors), length), np.nan, np.float32), lengths_of(vectors) == length
    chosen = vectors if fits.all() else vectors.filter(fits)
    matrix[fits] = chosen.flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    return matrix


def _split(text: pa.Array, separator: str) -> pa.Array:
    """Where a cell has the separator, a comma may be a decimal one, and splits nothing."""
    text = values.as_text(pc.utf8_trim(text, "[](){}"))
    spaced = pc.replace_substring_regex(text, r"\s*,\s*|\s+", separator.replace("\\", "\\\\"))
    return pc.split_pattern(pc.if_else(pc.match_substring(text, separator), text, spaced), separator)
