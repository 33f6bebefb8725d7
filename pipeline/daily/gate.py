"""Whether a candidate is no worse than the live model, on rows that both have scored."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.metrics import Metrics, auc_influence, losses, sigmoid
from pipeline.features.histograms import to_ordered
from pipeline.settings.daily import GateSettings

# One pass over the rows: the candidate's logits, the live model's, the labels and the weights.
type PairedBlocks = Callable[[], Iterable[tuple[NDArray, NDArray, NDArray, NDArray]]]


@dataclass(frozen=True)
class Comparison:
    metric: str
    candidate: float
    live: float
    # By how much the candidate is worse, and may be.
    worse_by: float
    allowed: float
    passes: bool


@dataclass(frozen=True)
class Decision:
    outcome: Literal["passed", "rejected", "not compared"]
    # The version that was live.
    against: str | None
    comparisons: list[Comparison]
    beats_a_constant: bool = True


def compare(blocks: PairedBlocks, gate: GateSettings) -> list[Comparison]:
    """Each tolerance is a fixed part, and a number of standard errors of the paired difference."""
    both = Metrics(), Metrics()
    for *logits, labels, weights in blocks():
        for metrics, scores in zip(both, logits, strict=True):
            metrics.add(scores, labels, weights)
    candidate, live = (metrics.result() for metrics in both)
    worse_by = {
        "auc": live["auc"] - candidate["auc"],
        "logloss": candidate["logloss"] - live["logloss"],
        "calibration": abs(candidate["calibration"] - 1) - abs(live["calibration"] - 1),
    }
    fixed = {"auc": gate.auc, "logloss": gate.logloss * live["logloss"], "calibration": gate.calibration}
    errors = _standard_errors(blocks, both, worse_by["logloss"])
    allowed = {name: fixed[name] + gate.standard_errors * error for name, error in zip(worse_by, errors, strict=True)}
    return [
        Comparison(name, candidate[name], live[name], gap, allowed[name], bool(gap <= allowed[name]))
        for name, gap in worse_by.items()
    ]


def _standard_errors(blocks: PairedBlocks, both: tuple[Metrics, Metrics], logloss_gap: float) -> list[float]:
    """Of AUC, logloss and calibration: the root of the summed squares of what each row moves them by."""
    histograms = [metrics.scores.totals() for metrics in both]
    influences = [auc_influence(amounts) for _, amounts in histograms]
    total, clicks = histograms[0][1].sum(), histograms[0][1][:, 1].sum()
    squares = np.zeros(3)
    for candidate, live, labels, weights in blocks():
        first, second = (
            influence[np.searchsorted(scores, to_ordered(logits.astype(np.float32)), "right") - 1, labels.astype(int)]
            for logits, (scores, _), influence in zip((candidate, live), histograms, influences, strict=True)
        )
        moves = [
            first - second,
            (losses(candidate, labels) - losses(live, labels) - logloss_gap) / total,
            # The candidate was calibrated on about as many other rows, whose noise adds to these rows'.
            math.sqrt(2) * (sigmoid(candidate) - labels) / clicks,
        ]
        squares += np.square(weights * np.array(moves)).sum(axis=1)
    return np.sqrt(squares).tolist()
