"""RMSE, MAE and R², accumulated in bounded memory, and the blend that has the least squared error."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.combiner import CAUTIOUS_STRENGTH, Combiner
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks, Truth
from pipeline.models.labels import Label

BIAS_STEPS, CHANCE_ERRORS = 8, 2


def predictions(scores: NDArray, label: Label) -> NDArray[np.float64]:
    return scores.astype(np.float64).clip(min=label.floor)


class RegressionMetrics:
    """Takes rows in any order and grouping; accumulators from several workers merge."""

    def __init__(self, label: Label) -> None:
        self.label, self.rows = label, 0
        # Of each row's weighted terms, about the label's median: their sums, and their summed products.
        self.sums, self.products = np.zeros(8), np.zeros((8, 8))

    def add(self, scores: NDArray, truth: Truth) -> None:
        actual, predicted = truth.labels - self.label.threshold, predictions(scores, self.label) - self.label.threshold
        errors = predicted - actual
        parts = [np.ones(len(scores)), errors**2, np.abs(errors), actual, actual**2, predicted, predicted**2]
        terms = truth.weights * np.array([*parts, actual * predicted])
        self.rows += len(scores)
        self.sums += terms.sum(axis=1)
        self.products += terms @ terms.T

    def merge(self, other: RegressionMetrics) -> None:
        self.rows += other.rows
        self.sums += other.sums
        self.products += other.products

    @property
    def is_defined(self) -> bool:
        """Whether the label varies."""
        return bool(self.sums[0] * self.sums[4] > self.sums[3] ** 2 * (1 + 1e-12))

    def result(self) -> dict[str, float | None]:
        _, square, size, actual, actual_square, predicted, predicted_square, product = (
            self.sums / self.sums[0]
        ).tolist()
        variance, spread = actual_square - actual**2, max(predicted_square - predicted**2, 0)
        total, rmse = actual + self.label.threshold, math.sqrt(square)
        # The ratio of totals says nothing of a label that may be negative.
        ratio = (predicted + self.label.threshold) / total if self.label.floor is not None and total > 0 else None
        return {
            "rmse": rmse,
            "mae": size,
            "r2": 1 - square / variance,
            "calibration": ratio,
            "correlation": (product - actual * predicted) / math.sqrt(variance * spread) if spread else 0.0,
            "rows": self.rows,
            "rmse_error": self._error({1: 1}) / (2 * rmse or 1),
            "mae_error": self._error({2: 1}),
            "calibration_error": ratio and self._error({5: 1, 3: -ratio}) / total,
            "correlation_error": math.sqrt(self.products[0, 0]) / float(self.sums[0]),
        }

    def _error(self, mix: dict[int, float]) -> float:
        """Of the mean of that mix of the terms."""
        factors = np.zeros(len(self.sums))
        factors[list(mix)] = list(mix.values())
        factors[0] = -factors @ self.sums / self.sums[0]
        return math.sqrt(max(factors @ self.products @ factors, 0)) / float(self.sums[0])


def paired_gaps(blocks: PairedBlocks, label: Label) -> list[Gap]:
    both, moved = [RegressionMetrics(label), RegressionMetrics(label)], np.zeros((2, 2))
    for *scores, truth in blocks():
        errors = np.array([predictions(own, label) - truth.labels for own in scores])
        for metrics, own in zip(both, scores, strict=True):
            metrics.add(own, truth)
        moves = truth.weights * np.array([errors[0] ** 2 - errors[1] ** 2, np.abs(errors[0]) - np.abs(errors[1])])
        moved += moves.sum(axis=1), np.square(moves).sum(axis=1)
    new, old = ({key: value or 0.0 for key, value in metrics.result().items()} for metrics in both)
    square, size = (np.sqrt((moved[1] - moved[0] ** 2 / both[0].rows).clip(min=0)) / both[0].sums[0]).tolist()
    gaps = [
        Gap("rmse", new["rmse"], old["rmse"], new["rmse"] - old["rmse"], square / (new["rmse"] + old["rmse"] or 1)),
        Gap("mae", new["mae"], old["mae"], new["mae"] - old["mae"], size),
    ]
    if not new["calibration"]:
        return gaps
    ratios = new["calibration"], old["calibration"]
    return [
        *gaps,
        Gap("calibration", *ratios, abs(ratios[0] - 1) - abs(ratios[1] - 1), math.sqrt(2) * new["calibration_error"]),
    ]


def fit_blend(towers: Sequence[str], blocks: TowerBlocks, label: Label, training_mean: float, rows: int) -> Combiner:
    """The towers have the training rows' mean. Its bias follows these rows only as far as they differ beyond chance.

    With a heavy tail, the mean of a tenth of the rows may be several percent off.
    """
    deviation, moments, count, squares = 2 * label.scale, np.zeros((len(towers) + 2,) * 2), 0, 0.0
    for scores, truth in blocks():
        columns = (np.array([*map(scores.__getitem__, towers), truth.labels]) - training_mean) / deviation
        columns = np.vstack([columns, np.ones(len(truth.labels))])
        moments += columns * truth.weights @ columns.T
        count, squares = count + len(truth.labels), squares + float(np.square(truth.weights).sum())
    means, total = moments[-1, :-1] / moments[-1, -1], moments[-1, -1]
    centred, pull = moments[:-1, :-1] - total * np.outer(means, means), CAUTIOUS_STRENGTH * np.eye(len(towers))
    weights = np.linalg.solve(centred[:-1, :-1] + pull, centred[:-1, -1] + pull.mean(axis=1))
    errors = np.append(-weights, 1)
    missed, noise = errors @ means, errors @ centred @ errors / total * squares / total**2
    followed = max(1 - CHANCE_ERRORS**2 * noise / (missed**2 or 1e-300), count / (count + rows))
    target = training_mean + deviation * (means[-1] - (1 - followed) * missed)
    named: dict = dict(zip(towers, weights.tolist(), strict=True))
    bias = float(target - weights @ (training_mean + deviation * means[:-1]))
    # The floor raises the mean.
    for _ in range(0 if label.floor is None else BIAS_STEPS):
        sums = (truth.weights @ predictions(Combiner(named, bias).logits(own), label) for own, truth in blocks())
        bias -= float(sum(sums) / total - target)
    return Combiner(named, bias)
