"""Carrying a stored model's field on to new rows. Old ids keep their table rows, and new ids get free ones."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.features.fields import UNSEEN_ROW, Categorical, Field, most_frequent
from pipeline.features.histograms import LabelCounts
from pipeline.features.leaks import Leak, LeakCheck
from pipeline.features.past_rates import PastRate
from pipeline.features.profile import ColumnBlock, training_amounts
from pipeline.readers.parts import blaming_cells
from pipeline.settings.data import DataSettings

# An id gives up its row once its count has decayed to this.
FORGOTTEN_COUNT = 0.01


class Grown(NamedTuple):
    field: Field
    forgotten: int
    # Table rows that now serve a new id.
    new_rows: NDArray[np.int64]
    # In these rows. A column may come to do so long after it was chosen.
    gives_label_away: Leak


def grow_field(field: Field, blocks: Iterable[ColumnBlock], decay: float, data: DataSettings) -> Grown:
    counts, unseen, check = field.counts * decay, LabelCounts(), LeakCheck(field)
    # The blocks of a shared vocabulary are of several columns. Each is checked as its own field grows.
    own = LabelCounts()
    for cells, roles, spans in blocks:
        with blaming_cells(spans):
            readings = field.read(cells)
        amounts, rows = training_amounts(cells, roles), field.rows(readings).astype(np.intp)
        times = amounts.sum(axis=1)
        np.add.at(counts, rows, times)
        if cells.name == field.column:
            check.add(readings, rows, amounts, roles if cells.lengths is not None else None)
        if isinstance(field, Categorical):
            is_new = (rows == UNSEEN_ROW) & (times > 0)
            (own if cells.name == field.column else unseen).add(readings[is_new], amounts[is_new])
    leaks = check.gives_label_away(own.totals()[1])
    unseen.add(*own.totals())
    keys, amounts = unseen.totals()
    if not isinstance(field, Categorical):
        return Grown(replace(field, counts=counts), 0, np.empty(0, np.int64), leaks)
    is_frequent = amounts.sum(axis=1) >= data.min_count
    return Grown(
        *_admit(field, counts, keys[is_frequent], amounts[is_frequent].sum(axis=1), data.max_vocabulary), leaks
    )


def grow_past(field: PastRate, blocks: Iterable[tuple[NDArray, NDArray]], decay: float, data: DataSettings) -> Grown:
    """A block is its training rows' keys, and their non-clicks and clicks."""
    added, counts = LabelCounts(), field.counts * decay
    for keys, amounts in blocks:
        added.add(keys, amounts)
        counts += len(keys)
    field = replace(field.with_rows(added.totals(), decay, data.max_vocabulary), counts=counts)
    return Grown(field, 0, np.empty(0, np.int64), Leak.NONE)


def _admit(
    field: Categorical, counts: NDArray, new_keys: NDArray, new_counts: NDArray, limit: int
) -> tuple[Categorical, int, NDArray[np.int64]]:
    old_rows = field.rows(field.keys)
    keys, key_counts = np.append(field.keys, new_keys), np.append(counts[old_rows], new_counts)
    chosen = most_frequent(key_counts, FORGOTTEN_COUNT, limit)
    stayed, added = chosen[chosen < len(old_rows)], chosen[chosen >= len(old_rows)]

    is_free = np.ones(len(counts) + len(added), bool)
    is_free[UNSEEN_ROW] = is_free[old_rows[stayed]] = False
    given = np.flatnonzero(is_free)[: len(added)]
    rows = np.append(old_rows[stayed], given)
    grown = np.zeros(max(len(counts), rows.max() + 1))
    grown[rows], grown[UNSEEN_ROW] = key_counts[chosen], max(counts[UNSEEN_ROW] - key_counts[added].sum(), 0)
    order = np.argsort(keys[chosen])
    field = replace(field, counts=grown, keys=keys[chosen][order], key_rows=rows[order].astype(np.int32))
    return field, len(old_rows) - len(stayed), given
