"""Whether a column gives the label away. `amounts` is [values, 2]: non-clicks and clicks."""

import numpy as np
from numpy.typing import NDArray

# It does if guessing by it errs less than this share as often as guessing blind.
LEAK_ERRORS = 0.05
# Rarer values would seem to predict their own labels.
LEAK_MIN_COUNT = 10
# It also does if some of its rows all but always have one label, as a purchase always has a click. The other label
# must be this rare there, and this many times rarer than elsewhere, in rows enough to tell.
IMPURITY, ODDS_RATIO, EXPECTED_OTHERS = 0.01, 50, 30
# Of the non-clicks and of the clicks, the least share that such rows hold: as one value, and as a range of values.
# A range without clicks is no sign: any strong feature has one.
VALUE_SHARES, RANGE_SHARES = (0.25, 0.02), (np.inf, 0.25)
FEW_VALUES = 64


def _is_one_sided(parts: NDArray, total: NDArray, least_shares: tuple[float, float]) -> bool:
    """`parts` has the amounts of each set of rows to try."""
    shares = parts / total.clip(min=1)
    is_pure = (parts[:, ::-1] <= IMPURITY * parts) & (ODDS_RATIO * shares[:, ::-1] <= shares)
    return bool((is_pure & (shares >= least_shares) & (shares * total[::-1] >= EXPECTED_OTHERS)).any())


def _a_value_is_one_sided(amounts: NDArray) -> bool:
    """Or all but the commonest, which is how a column says that nothing happened."""
    total, commonest = amounts.sum(axis=0), amounts[(amounts[:, 0] + amounts[:, 1]).argmax()]
    return _is_one_sided(np.vstack([_few(amounts), total - commonest]), total, VALUE_SHARES)


def _few(amounts: NDArray) -> NDArray:
    """Of many ids some are pure by right, as popular items are among sampled non-clicks."""
    return amounts if len(amounts) <= FEW_VALUES else amounts[:0]


def ids_give_label_away(amounts: NDArray) -> bool:
    total = amounts.sum(axis=0)
    common = amounts[amounts[:, 0] + amounts[:, 1] >= LEAK_MIN_COUNT]
    errors = common.min(axis=1).sum() + (total - common.sum(axis=0)).min()
    return bool(errors < LEAK_ERRORS * total.min()) or _a_value_is_one_sided(amounts)


def an_item_gives_label_away(amounts: NDArray, rows: NDArray) -> bool:
    """By being in a list, or by being absent. `rows` has the non-clicks and clicks of all the lists."""
    errors = amounts + np.abs(rows - amounts)[:, ::-1]
    return bool(errors.min() < LEAK_ERRORS * rows.min()) or _is_one_sided(_few(amounts), rows, VALUE_SHARES)


def numbers_give_label_away(amounts: NDArray, missing: NDArray) -> bool:
    """By a threshold, by one value, or by being missing."""
    below = amounts.cumsum(axis=0)
    above, total = below[-1] - below, below[-1] + missing
    errors = (below.min(axis=1) + above.min(axis=1)).min() + missing.min()
    return (
        bool(errors < LEAK_ERRORS * total.min())
        or _is_one_sided(np.vstack([below, above]), total, RANGE_SHARES)
        or _a_value_is_one_sided(np.vstack([amounts, missing]))
    )
