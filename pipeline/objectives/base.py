"""What the pipeline asks of an objective."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks, Truth
from pipeline.models.labels import Label
from pipeline.readers.cells import Cells

# Past rates count a label above this quantile as if it were there.
SPAN_QUANTILE = 0.99


class Accumulator(Protocol):
    rows: int

    def add(self, scores: NDArray, truth: Truth, /) -> None: ...

    def merge(self, other: Any) -> None: ...

    @property
    def is_defined(self) -> bool: ...

    def result(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class BlendContext:
    """What a blend knows beside the validation rows' scores."""

    training_rows: int
    training_mean: float
    # What a tower predicts before it has learned anything.
    offset: float
    is_enough: bool
    towers_go_on: bool
    is_warm: bool


@dataclass(frozen=True)
class Objective:
    # The name of what `predict` writes; and of its function in `models.losses`.
    output: ClassVar[str]
    loss: ClassVar[str]
    # The metrics to show, with their titles. The first two matter most.
    shown: ClassVar[dict[str, str]]
    # The metric that training stops by; and one that is `chance` for a constant. Both rise with skill.
    goal: ClassVar[str]
    skill: ClassVar[str]
    chance: ClassVar[float]
    label: Label

    def read(self, cells: Cells, has_trials: bool) -> NDArray[np.float64]:
        """Of each distinct value, with NaN for a missing one. It refuses what does not fit."""
        raise NotImplementedError

    def fitted(self, values: NDArray, counts: NDArray) -> Label:
        """From the training rows' ascending values."""
        raise NotImplementedError

    def offset(self, mean: float) -> float:
        """The score of a model that knows only the label's mean."""
        raise NotImplementedError

    def as_click_rate(self, mean: float) -> float:
        """That of a binary label whose gradients are as large. Training's defaults follow it."""
        return mean

    def metrics(self) -> Accumulator:
        raise NotImplementedError

    def gaps(self, blocks: PairedBlocks) -> list[Gap]:
        """The first two are in its first two metrics."""
        raise NotImplementedError

    def blend(self, towers: Sequence[str], blocks: TowerBlocks, context: BlendContext) -> Combiner:
        raise NotImplementedError

    def predictions(self, scores: NDArray) -> NDArray[np.float64]:
        return scores.astype(np.float64)


def threshold_and_span(values: NDArray, counts: NDArray) -> dict[str, Any]:
    """The threshold that halves the rows most evenly, and a range that leaves out the tails."""
    shares = counts.cumsum() / counts.sum()
    low, high = values[np.searchsorted(shares, [1 - SPAN_QUANTILE, SPAN_QUANTILE])].tolist()
    span = (low, high) if low < high else (float(values[0]), float(max(values[-1], values[0] + 1e-30)))
    middle = int(np.abs(shares - 0.5).argmin())
    # Large logs' values are the least of their bins.
    return {"threshold": float(np.nextafter(values[min(middle + 1, len(values) - 1)], -np.inf)), "span": span}
