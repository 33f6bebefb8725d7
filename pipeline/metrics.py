"""AUC, logloss, normalised entropy and calibration, accumulated in bounded memory."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# AUC is exact up to this many distinct scores. Past it, neighbouring scores share a bin.
MAX_BINS = 2**20


def sigmoid(logits: NDArray) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def total_logloss(logits: NDArray, labels: NDArray) -> float:
    return float(np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64)).sum())


@dataclass
class Metrics:
    """Takes rows in any order and grouping; accumulators from several workers merge."""

    loss: float = 0.0
    predicted_clicks: float = 0.0
    dropped_bits: int = 0
    # Pieces of a histogram: ordered integer scores, and [non-clicks, clicks] for each.
    pieces: list[tuple[NDArray[np.int32], NDArray[np.int64]]] = field(default_factory=list)

    def add(self, logits: NDArray, labels: NDArray) -> None:
        self.loss += total_logloss(logits, labels)
        self.predicted_clicks += float(sigmoid(logits).sum())
        clicks = labels.astype(np.int64)
        self._append(_ordered(logits), np.stack([1 - clicks, clicks], axis=1))

    def merge(self, other: "Metrics") -> None:
        self.loss += other.loss
        self.predicted_clicks += other.predicted_clicks
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        for scores, counts in other.pieces:
            self._append(scores, counts)

    def result(self) -> dict[str, float]:
        """Needs rows of both classes."""
        self._compact()
        others, clicks = self.pieces[0][1].T.astype(np.float64)
        rows = clicks.sum() + others.sum()
        rate = clicks.sum() / rows
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        return {
            "auc": float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum())),
            "logloss": float(self.loss / rows),
            "normalized_entropy": float(self.loss / rows / entropy),
            "calibration": float(self.predicted_clicks / clicks.sum()),
            "rows": int(rows),
        }

    def _append(self, scores: NDArray[np.int32], counts: NDArray[np.int64]) -> None:
        self.pieces.append((scores, counts))
        if sum(len(scores) for scores, _ in self.pieces) > 2 * MAX_BINS:
            self._compact()

    def _compact(self) -> None:
        scores, counts = (np.concatenate(column) for column in zip(*self.pieces, strict=True))
        order = np.argsort(scores)
        scores = scores[order]
        while np.count_nonzero(steps := np.diff(scores >> self.dropped_bits)) >= MAX_BINS:
            self.dropped_bits += 1
        starts = np.concatenate([[0], np.flatnonzero(steps) + 1])
        self.pieces = [(scores[starts], np.add.reduceat(counts[order], starts))]


def _ordered(logits: NDArray) -> NDArray[np.int32]:
    """Integers that sort as the float32 logits do."""
    bits = logits.astype(np.float32).view(np.int32)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
