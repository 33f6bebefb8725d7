"""Lists of numbers of one length, such as text embeddings."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.features import leaks
from pipeline.features.fields import MISSING_ROW, Field
from pipeline.features.profile import ColumnBlock
from pipeline.readers.cells import Cells
from pipeline.readers.parts import blaming_cells
from pipeline.readers.vectors import lengths_of

# Standard deviations.
VECTOR_BOUND = 8.0
# Lists are vectors if this share of them has one length. The others are then mistakes.
USUAL_LENGTH_SHARE = 0.9
# A dimension gives the label away if the classes' means lie so many of their standard deviations apart.
LEAK_DISTANCE = 5


@dataclass(frozen=True)
class Vector(Field):
    """Each dimension is standardised, and a missing one is the mean. Row 0 serves missing cells, and row 1 the rest."""

    kind = "vector"
    feature_kind = "vector"
    means: NDArray[np.float32]
    # One over the standard deviation.
    factors: NDArray[np.float32]

    def read(self, cells: Cells) -> NDArray:
        return cells.vectors(len(self.means))

    def rows(self, readings: NDArray) -> NDArray:
        return ~np.isnan(readings).all(axis=1) | (self.counts[MISSING_ROW] == 0)

    def scales(self, readings: NDArray) -> NDArray:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.nan_to_num((readings - self.means) * self.factors, copy=False).clip(-VECTOR_BOUND, VECTOR_BOUND)


def training_lengths(blocks: Iterable[ColumnBlock]) -> Counter[int]:
    """Of the cells that are not missing."""
    lengths = Counter[int]()
    for cells, roles, _ in blocks:
        found, counts = np.unique(lengths_of(cells.distinct)[roles < 2], return_counts=True)
        lengths.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    del lengths[0]
    return lengths


def fit_vector(name: str, length: int, blocks: Callable[[], Iterable[ColumnBlock]]) -> tuple[Vector, leaks.Leak]:
    """The field, and whether it gives the label away."""
    # By label: the number, sum and summed square of each dimension's values. And [table row, label].
    moments, amounts = np.zeros((2, 3, length)), np.zeros((2, 2), np.int64)
    for cells, roles, spans in blocks():
        with blaming_cells(spans):
            matrix = cells.vectors(length)
        for label in (0, 1):
            own = matrix[roles == label].astype(np.float64)
            amounts[:, label] += np.bincount(~np.isnan(own).all(axis=1), minlength=2)
            own[~(is_finite := np.isfinite(own))] = 0
            moments[label] += is_finite.sum(axis=0), own.sum(axis=0), np.einsum("rd,rd->d", own, own)
    (mean, variance), (others, clicks) = _mean_and_variance(moments.sum(axis=0)), map(_mean_and_variance, moments)
    # Less is what rounding leaves of a constant.
    varies = variance > 1e-12 * mean**2 + 1e-60
    factors = np.divide(1, np.sqrt(variance), np.zeros(length), where=varies)
    separates = np.square(clicks[0] - others[0]) > LEAK_DISTANCE**2 * (clicks[1] + others[1]) / 2
    is_leak = (separates & varies & (moments[:, 0].min(axis=0) >= leaks.LEAK_MIN_COUNT)).any()
    field = Vector(name, "vector", amounts.sum(axis=1), mean.astype(np.float32), factors.astype(np.float32))
    return field, leaks.Leak.PREDICTS if is_leak else leaks.ids_give_label_away(amounts)


def _mean_and_variance(moments: NDArray) -> tuple[NDArray, NDArray]:
    mean, mean_square = moments[1:] / moments[0].clip(min=1)
    return mean, (mean_square - mean**2).clip(min=0)
