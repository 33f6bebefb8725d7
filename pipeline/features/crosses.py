"""Columns made of other columns' ids. Stored models hold their keys, so these rules change only by a migration."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.features.histograms import scrambled
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.values import MISSING_KEY
from pipeline.settings.data import cross_name, intersection_names

# It leaves a hash 59 bits, so that it is its own key.
CROSS_SHIFT = 5


def with_crosses(columns: Mapping[str, Cells], form: CellFormat) -> dict[str, Cells]:
    """Adds each cross and intersection that is not there, and whose columns are."""
    wanted = (names for names in form.crosses if set(names) <= columns.keys() and cross_name(names) not in columns)
    made = [product([columns[name] for name in names]) for names in wanted]
    for first, second in form.intersections:
        if first in columns and second in columns and intersection_names(first, second)[0] not in columns:
            made += _intersection(columns[first], columns[second])
    return {**columns, **{cells.name: cells for cells in made}}


def product(parts: Sequence[Cells]) -> Cells:
    """One of the parts may be a list, which gives an id for each of its items."""
    lengths = next((part.lengths for part in parts if part.lengths is not None), None)
    mixed: NDArray[np.uint64] = np.zeros(1, np.uint64)
    for part in parts:
        keys = part.row_keys()
        keys = keys.repeat(lengths) if lengths is not None and part.lengths is None else keys
        mixed = scrambled(keys, mixed)
    return _cells(cross_name([part.name for part in parts]), parts[0].form, _ids(mixed), lengths)


def _intersection(first: Cells, second: Cells) -> list[Cells]:
    """A list of the ids that both have in a row, each once; and their number. Missing is no id here."""
    keys, codes = np.unique(np.append(first.keys(), second.keys()), return_inverse=True)
    sides = zip((first, second), np.split(codes, [len(first.distinct)]), strict=True)
    both = np.intersect1d(*(_owners(part) * len(keys) + own[part.positions] for part, own in sides))
    owners, shared = np.divmod(both, max(len(keys), 1))
    is_id = keys[shared] != MISSING_KEY
    counts = np.bincount(owners[is_id], minlength=len(first.positions if first.lengths is None else first.lengths))
    # An empty list holds one missing item.
    lengths = counts.clip(min=1).astype(np.int32)
    is_missing, items = (counts == 0).repeat(lengths), np.zeros(lengths.sum(), np.uint64)
    items[~is_missing] = scrambled(keys[shared[is_id]])
    names = intersection_names(first.name, second.name)
    return [
        _cells(names[0], first.form, _ids(items, is_missing), lengths),
        _cells(names[1], first.form, pa.array(counts), None),
    ]


def _owners(cells: Cells) -> NDArray[np.int64]:
    if cells.lengths is None:
        return np.arange(len(cells.positions))
    return np.arange(len(cells.lengths)).repeat(cells.lengths)


def _ids(hashes: NDArray[np.uint64], is_missing: NDArray[np.bool_] | None = None) -> pa.Array:
    return pa.array((hashes >> CROSS_SHIFT).view(np.int64), mask=is_missing)


def _cells(name: str, form: CellFormat, items: pa.Array, lengths: NDArray[np.int32] | None) -> Cells:
    encoded = items.dictionary_encode(null_encoding="encode")
    return Cells(name, form, encoded.dictionary, encoded.indices.to_numpy(), lengths)
