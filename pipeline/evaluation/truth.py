"""What rows are held against, and how two models' scores of the same rows differ."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Truth:
    # [rows], or [rows, labels] with NaN where one is null. A binary label may be a rate.
    labels: NDArray
    weights: NDArray
    # The impressions that each row stands for.
    trials: NDArray | None = None
    groups: NDArray[np.int64] | None = None

    def __getitem__(self, rows: Any) -> Truth:
        return replace(self, **{name: array[rows] for name, array in vars(self).items() if array is not None})

    @property
    def amounts(self) -> NDArray:
        """Each row's whole weight."""
        return self.weights if self.trials is None else self.weights * self.trials

    def of_label(self, place: int) -> tuple[NDArray[np.bool_] | slice, Truth]:
        """The rows that have that label, and their truth."""
        if self.labels.ndim == 1:
            return slice(None), self
        known = ~np.isnan(self.labels[:, place])
        return known, Truth(self.labels[:, place], self.weights, self.trials, self.groups)[known]


def of_label(scores: NDArray, place: int) -> NDArray:
    """The scores of several labels have a column for each."""
    return scores if scores.ndim == 1 else scores[:, place]


class Gap(NamedTuple):
    metric: str
    candidate: float
    live: float
    # By how much the candidate is worse, and the standard error of that.
    worse_by: float
    error: float


# One pass over the rows, a block at a time: with each tower's scores; or with a candidate's and a live model's.
type TowerBlocks = Callable[[], Iterable[tuple[Mapping[str, NDArray], Truth]]]
type PairedBlocks = Callable[[], Iterable[tuple[NDArray, NDArray, Truth]]]
