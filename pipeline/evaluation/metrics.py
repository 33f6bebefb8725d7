"""AUC, logloss, normalised entropy and calibration, accumulated in bounded memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.truth import Gap, PairedBlocks, Truth
from pipeline.features.histograms import Histogram, by_label, to_ordered

# AUC is exact up to this many distinct scores. Past it, neighbouring scores share a bin.
MAX_BINS = 2**20


# By tower and split. A metric that is undefined there is None.
type Results = dict[str, dict[str, dict[str, Any]]]


def sigmoid(logits: NDArray) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def losses(logits: NDArray, labels: NDArray) -> NDArray[np.float64]:
    return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64))


def impressions(truth: Truth) -> tuple[NDArray[np.intp] | slice, NDArray, NDArray | int]:
    """A row of several, or of a rate, as its non-clicks and its clicks: each part's row, label and number."""
    labels = truth.labels
    if truth.trials is None and ((labels == 0) | (labels == 1)).all():
        return slice(None), labels, 1
    counts = by_label(labels, truth.trials).T.ravel()
    return np.tile(np.arange(len(labels)), 2), np.repeat([0, 1], len(labels)), counts


def auc(amounts: NDArray) -> float:
    """From the non-clicks and clicks of each score, in ascending order."""
    others, clicks = amounts.T.astype(np.float64)
    return float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))


def auc_influence(amounts: NDArray) -> NDArray[np.float64]:
    """How far one unit of weight at each score, as a non-click and as a click, moves the AUC (DeLong et al. 1988)."""
    shares = amounts / amounts.sum(axis=0)
    below = shares.cumsum(axis=0) - shares / 2
    return (np.column_stack([1 - below[:, 1], below[:, 0]]) - auc(amounts)) / amounts.sum(axis=0)


class Metrics:
    """Takes rows in any order and grouping; accumulators from several workers merge."""

    def __init__(self) -> None:
        self.rows, self.loss, self.predicted_clicks = 0, 0.0, 0.0
        self.scores = Histogram(MAX_BINS)
        # For the standard errors: summed products of each row's weighted 1, label, probability and loss.
        self.products = np.zeros((4, 4))

    def add(self, logits: NDArray, truth: Truth) -> None:
        self.rows += len(logits) if truth.trials is None else round(truth.trials.sum())
        rows, labels, counts = impressions(truth)
        logits, weights = logits[rows], truth.weights[rows]
        terms = weights * np.array([np.ones(len(logits)), labels, sigmoid(logits), losses(logits, labels)])
        summed = terms * counts
        self.predicted_clicks += float(summed[2].sum())
        self.loss += float(summed[3].sum())
        self.products += summed @ terms.T
        self.scores.add(to_ordered(logits.astype(np.float32)), by_label(labels, weights * counts))

    def merge(self, other: Metrics) -> None:
        self.rows += other.rows
        self.loss += other.loss
        self.predicted_clicks += other.predicted_clicks
        self.products += other.products
        self.scores.merge(other.scores)

    @property
    def is_defined(self) -> bool:
        """Whether both classes have weight."""
        return bool(self.scores.totals()[1].sum(axis=0).all())

    def auc_error(self) -> float:
        """Its standard error."""
        _, amounts = self.scores.totals()
        squares = np.array([self.products[0, 0] - self.products[1, 1], self.products[1, 1]])
        return math.sqrt(
            (amounts * auc_influence(amounts) ** 2).sum(axis=0) @ (squares.clip(min=0) / amounts.sum(axis=0))
        )

    def result(self) -> dict[str, float]:
        """Needs weight in both classes."""
        _, amounts = self.scores.totals()
        total, clicks = amounts.sum(), amounts[:, 1].sum()
        rate = clicks / total
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        return {
            "auc": auc(amounts),
            "logloss": float(self.loss / total),
            "normalized_entropy": float(self.loss / total / entropy),
            "calibration": float(self.predicted_clicks / clicks),
            "rows": self.rows,
            "auc_error": self.auc_error(),
            "logloss_error": self._error([-self.loss / total, 0, 0, 1]) / float(total),
            "calibration_error": self._error([0, -self.predicted_clicks / clicks, 1, 0]) / float(clicks),
        }

    def _error(self, factors: list[float]) -> float:
        """Of the sum over the rows of that mix of their terms, whose mean is zero."""
        return math.sqrt(max(factors @ self.products @ factors, 0))


def paired_gaps(blocks: PairedBlocks) -> list[Gap]:
    """A standard error is the root of the summed squares of what each row moves the gap by."""
    both = Metrics(), Metrics()
    for *scores, truth in blocks():
        for metrics, logits in zip(both, scores, strict=True):
            metrics.add(logits, truth)
    candidate, live = (metrics.result() for metrics in both)
    worse_by = {
        "auc": live["auc"] - candidate["auc"],
        "logloss": candidate["logloss"] - live["logloss"],
        "calibration": abs(candidate["calibration"] - 1) - abs(live["calibration"] - 1),
    }
    histograms = [metrics.scores.totals() for metrics in both]
    influences, squares = [auc_influence(amounts) for _, amounts in histograms], np.zeros(3)
    total, clicks = histograms[0][1].sum(), histograms[0][1][:, 1].sum()
    for *scores, truth in blocks():
        rows, labels, counts = impressions(truth)
        new, old = (logits[rows] for logits in scores)
        first, second = (
            influence[np.searchsorted(bins, to_ordered(logits.astype(np.float32)), "right") - 1, labels.astype(int)]
            for logits, (bins, _), influence in zip((new, old), histograms, influences, strict=True)
        )
        moves = [
            first - second,
            (losses(new, labels) - losses(old, labels) - worse_by["logloss"]) / total,
            # The candidate was calibrated on about as many other rows, whose noise adds to these rows'.
            math.sqrt(2) * (sigmoid(new) - labels) / clicks,
        ]
        squares += (np.square(truth.weights[rows] * np.array(moves)) * counts).sum(axis=1)
    errors = np.sqrt(squares).tolist()
    return [
        Gap(name, candidate[name], live[name], worse_by[name], error)
        for name, error in zip(worse_by, errors, strict=True)
    ]
