"""Telling copies of a row, which must share a split, from repeats that are impressions of their own."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pipeline.features.histograms import LabelCounts, Totals, scrambled
from pipeline.readers.cells import Cells

# Distinct rows: those of the least hashes, so that every block samples the same ones.
SAMPLE_ROWS = 2**16
# With fewer, to hold any of them out whole would hide a part of the log from training.
FEW_DISTINCT_ROWS = 200
# Of the rows that repeat. Chance gives at most a half.
PAIRED_SHARE = 0.75


def row_hashes(columns: Iterable[Cells], rows: int) -> NDArray[np.int64]:
    mixed = np.zeros(rows, np.uint64)
    for cells in columns:
        if cells.name in cells.form.vectors:
            mixed = scrambled(_vector_hashes(cells.distinct), mixed)
            continue
        # A fraction's key would go through its text.
        is_float = pa.types.is_floating(cells.distinct.type)
        keys = (cells.numbers().view(np.int64) if is_float else cells.keys())[cells.positions]
        if cells.lengths is not None:
            keys = np.add.reduceat(scrambled(keys), cells.lengths.cumsum() - cells.lengths)
        mixed = scrambled(keys, mixed)
    return mixed.view(np.int64)


def _vector_hashes(vectors: pa.Array) -> NDArray[np.uint64]:
    numbers, bounds = vectors.values.to_numpy(zero_copy_only=False), pairwise(vectors.offsets.to_numpy().tolist())
    return np.fromiter((xxh3_64_intdigest(numbers[start:stop]) for start, stop in bounds), np.uint64)


def sampled(parts: Iterable[Totals]) -> Totals:
    """The non-clicks and clicks of some distinct rows."""
    keys, amounts = LabelCounts().totals()
    for part in parts:
        counts = LabelCounts()
        counts.add(keys, amounts)
        counts.add(*part)
        keys, amounts = (array[:SAMPLE_ROWS] for array in counts.totals())
    return keys, amounts


def are_copies(amounts: NDArray) -> bool:
    """Whether equal rows differ in their labels less than half as often as any two rows do."""
    repeated = amounts[amounts.sum(axis=1) > 1].astype(np.float64)
    if len(amounts) < FEW_DISTINCT_ROWS or not len(repeated):
        return False
    counts, shares = repeated.sum(axis=1), amounts.sum(axis=0) / amounts.sum()
    return bool((repeated.prod(axis=1) / (counts * (counts - 1))).mean() < shares.prod() / 2)


def are_aggregated(amounts: NDArray) -> bool:
    """Whether equal rows come as one for the clicks and one for the rest. Apart, each would belie the other."""
    repeated = amounts[amounts.sum(axis=1) > 1]
    return bool(
        len(amounts) >= FEW_DISTINCT_ROWS and len(repeated) and (repeated == 1).all(axis=1).mean() > PAIRED_SHARE
    )
