"""Whether a column gives the label away. `amounts` is [values, 2]: non-clicks and clicks."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from pipeline.features.fields import UNSEEN_ROW, Bucketed, Categorical, Field, Numeric
from pipeline.features.past_rates import PastRate

# It does if guessing by it errs less than this share as often as guessing blind.
LEAK_ERRORS = 0.05
# Rarer values would seem to predict their own labels.
LEAK_MIN_COUNT = 10
# It also does if some of its rows all but always have one label, as a purchase always has a click. The other label
# must be this rare there, in rows enough to tell.
IMPURITY, EXPECTED_OTHERS = 0.01, 30
# And so many times rarer than in all rows: beside non-clicks, and beside clicks. Some ad formats are hardly clicked.
ODDS_RATIOS = np.array([1000, 50])
# Of the non-clicks and of the clicks, the least share that such rows hold: as one value, and as a range of values.
# A range without clicks is no sign: any strong feature has one.
VALUE_SHARES, RANGE_SHARES = (0.25, 0.02), (np.inf, 0.25)
FEW_VALUES = 64
RANK_BINS = 4096


class Leak(IntEnum):
    NONE = 0
    # A sign only for a binary label: any strong feature of an amount has values that go with large ones alone.
    ONE_SIDED = 1
    PREDICTS = 2

    @classmethod
    def of(cls, errors: float, blind_errors: float, is_one_sided: bool) -> Leak:
        return cls.PREDICTS if errors < LEAK_ERRORS * blind_errors else cls(is_one_sided)


def _is_one_sided(parts: NDArray, total: NDArray, least_shares: tuple[float, float]) -> bool:
    """`parts` has the amounts of each set of rows to try."""
    shares = parts / total.clip(min=1)
    is_pure = (parts[:, ::-1] <= IMPURITY * parts) & (ODDS_RATIOS * shares[:, ::-1] <= shares)
    return bool((is_pure & (shares >= least_shares) & (shares * total[::-1] >= EXPECTED_OTHERS)).any())


def _a_value_is_one_sided(amounts: NDArray) -> bool:
    """Or all but the commonest, which is how a column says that nothing happened."""
    total, commonest = amounts.sum(axis=0), amounts[(amounts[:, 0] + amounts[:, 1]).argmax()]
    return _is_one_sided(np.vstack([_few(amounts), total - commonest]), total, VALUE_SHARES)


def _few(amounts: NDArray) -> NDArray:
    """Of many ids some are pure by right, as popular items are among sampled non-clicks."""
    return amounts if len(amounts) <= FEW_VALUES else amounts[:0]


def ids_give_label_away(amounts: NDArray) -> Leak:
    total = amounts.sum(axis=0)
    common = amounts[amounts[:, 0] + amounts[:, 1] >= LEAK_MIN_COUNT]
    errors = common.min(axis=1).sum() + (total - common.sum(axis=0)).min()
    return Leak.of(errors, total.min(), _a_value_is_one_sided(amounts))


def an_item_gives_label_away(amounts: NDArray, rows: NDArray) -> Leak:
    """By being in a list, or by being absent. `rows` has the non-clicks and clicks of all the lists."""
    errors = amounts + np.abs(rows - amounts)[:, ::-1]
    return Leak.of(errors.min(), rows.min(), _is_one_sided(_few(amounts), rows, VALUE_SHARES))


def numbers_give_label_away(amounts: NDArray, missing: NDArray) -> Leak:
    """By a threshold, by one value, or by being missing."""
    below = amounts.cumsum(axis=0)
    above, total = below[-1] - below, below[-1] + missing
    errors = (below.min(axis=1) + above.min(axis=1)).min() + missing.min()
    in_a_range = _is_one_sided(np.vstack([below, above]), total, RANGE_SHARES)
    return Leak.of(errors, total.min(), in_a_range or _a_value_is_one_sided(np.vstack([amounts, missing])))


class LeakCheck:
    """Of new rows, as a fitted field reads them."""

    def __init__(self, field: Field) -> None:
        self._field = field
        # By table row or, of a numeric field, by rank after the missing cells.
        self._amounts = np.zeros((RANK_BINS + 1 if isinstance(field, Numeric) else len(field.counts), 2), np.int64)
        self._lists = np.zeros(2, np.int64)

    def add(self, readings: NDArray, rows: NDArray, amounts: NDArray, list_roles: NDArray | None) -> None:
        if isinstance(self._field, Numeric):
            rows = np.where(np.isnan(readings), 0, np.ceil(RANK_BINS * self._field.scales(readings))).astype(np.intp)
        for label in (0, 1):
            np.add.at(self._amounts[:, label], rows.clip(max=len(self._amounts) - 1), amounts[:, label])
        if list_roles is not None:
            self._lists += np.bincount(list_roles, minlength=2)[:2]

    def gives_label_away(self, new_ids: NDArray) -> Leak:
        field, amounts = self._field, self._amounts
        if isinstance(field, PastRate) or not amounts.sum(axis=0).all():
            return Leak.NONE
        if isinstance(field, Numeric | Bucketed):
            return numbers_give_label_away(_used(amounts[1:]), amounts[0])
        amounts = np.vstack([amounts[UNSEEN_ROW + 1 :], new_ids]) if isinstance(field, Categorical) else amounts
        amounts = _used(amounts)
        return an_item_gives_label_away(amounts, self._lists) if self._lists.any() else ids_give_label_away(amounts)


def _used(amounts: NDArray) -> NDArray:
    """At least one."""
    return amounts[amounts.any(axis=1)] if amounts.any() else amounts[:1]
