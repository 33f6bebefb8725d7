"""NDCG, MRR and AUC within groups, and the blend that ranks best."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation import group_auc
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks, Truth
from pipeline.features.histograms import run_starts, scrambled

NDCG, CUTOFF = "ndcg_at_10", 10
# Past this, the metrics are those of a sample of whole groups.
MAX_ROWS = 2**22


class RankingMetrics:
    """Takes rows in any order and grouping; accumulators from several workers merge."""

    def __init__(self) -> None:
        # A group is in the sample if its hash begins with so many zeros.
        self.rows, self._zeros, self._parts, self._held = 0, 0, [np.empty(0, group_auc.RECORD)], 0

    def add(self, scores: NDArray, truth: Truth) -> None:
        assert truth.groups is not None
        self.rows += len(scores)
        self._hold(np.rec.fromarrays([truth.groups, scores, truth.weights, truth.labels], group_auc.RECORD))

    def merge(self, other: RankingMetrics) -> None:
        self.rows, self._zeros = self.rows + other.rows, max(self._zeros, other._zeros)
        self._hold(other._records())

    def _hold(self, records: NDArray) -> None:
        self._parts.append(self._sampled(records))
        self._held += len(self._parts[-1])
        while self._held > MAX_ROWS and len(self._records()) > MAX_ROWS:
            self._zeros += 1

    def _sampled(self, records: NDArray) -> NDArray:
        return records[scrambled(records["group"]) >> (63 - self._zeros) <= 1] if self._zeros else records

    def _records(self) -> NDArray:
        self._parts = [self._sampled(np.concatenate(self._parts))]
        self._held = len(self._parts[0])
        return self._parts[0]

    @property
    def is_defined(self) -> bool:
        """Whether some group has a relevant row."""
        return bool((self._records()["label"] * self._records()["weight"]).any())

    def by_group(self) -> tuple[NDArray, dict[str, NDArray]]:
        """The weights and metrics of the groups that have a relevant row, in the order of their keys.

        Rows of one score share their places' discounts, as if their order were drawn at random.
        """
        records = (held := self._records())[np.lexsort([-held["logit"], held["group"]])]
        starts = run_starts(records["group"])
        sizes, ties = np.diff(starts, append=len(records)), np.union1d(starts, run_starts(records["logit"]))
        ranks, gains = 1 + np.arange(len(records)) - starts.repeat(sizes), np.exp2(records["label"], dtype="f8") - 1
        discounts, tied = (ranks <= CUTOFF) / np.log2(1 + ranks), np.diff(ties, append=len(records))
        found = np.add.reduceat(gains * (np.add.reduceat(discounts, ties) / tied).repeat(tied), starts)
        best = np.add.reduceat(gains[np.lexsort([-gains, records["group"]])] * discounts, starts)
        # The expected place of a tie's first relevant row.
        relevant = np.add.reduceat(gains > 0, ties, dtype=np.int64)
        reciprocals = (relevant > 0) / (ranks[ties] - 1 + (tied + 1) / (relevant + 1))
        first = np.maximum.reduceat(reciprocals, np.searchsorted(ties, starts))
        weights, counts = np.add.reduceat(records["weight"], starts, dtype="f8") / sizes, best > 0
        return weights[counts], {NDCG: found[counts] / best[counts], "mrr": first[counts]}

    def result(self) -> dict[str, float | None]:
        (weights, values), result = self.by_group(), dict[str, float | None]()
        for name, own in values.items():
            result[name], result[f"{name}_error"] = mean_with_error(own, weights)
        auc, error = self._group_auc()
        return result | {"group_auc": auc, "group_auc_error": error, "groups": len(weights), "rows": self.rows}

    def _group_auc(self) -> tuple[float | None, float | None]:
        """Between the rows of a group's lowest label and its others."""
        records = (held := self._records())[np.lexsort([held["label"], held["group"]])]
        starts = run_starts(records["group"])
        records["label"] = records["label"] > records["label"][starts].repeat(np.diff(starts, append=len(records)))
        aucs, weights = group_auc.by_group(records)
        return mean_with_error(aucs, weights) if weights.any() else (None, None)


def mean_with_error(values: NDArray, weights: NDArray) -> tuple[float, float]:
    shares = weights / weights.sum()
    return float(shares @ values), float(np.linalg.norm(shares * (values - shares @ values)))


def paired_gaps(blocks: PairedBlocks) -> list[Gap]:
    both = RankingMetrics(), RankingMetrics()
    for *scores, truth in blocks():
        for metrics, own in zip(both, scores, strict=True):
            metrics.add(own, truth)
    (weights, new), (_, old) = (metrics.by_group() for metrics in both)
    means = {name: [mean_with_error(own[name], weights)[0] for own in (new, old)] for name in new}
    return [
        Gap(name, first, second, *mean_with_error(old[name] - new[name], weights))
        for name, (first, second) in means.items()
    ]


def fit_blend(towers: Sequence[str], blocks: TowerBlocks) -> Combiner:
    """The best by NDCG of the towers' mean, each tower, and the points halfway. A finer search would fit the noise."""
    mean, alone = np.full(len(towers), 1 / len(towers)), np.eye(len(towers))
    choices = [
        Combiner(dict(zip(towers, own.tolist(), strict=True)), 0.0) for own in (mean, *(mean + alone) / 2, *alone)
    ]

    def ndcg(combiner: Combiner) -> float:
        metrics = RankingMetrics()
        for scores, truth in blocks():
            metrics.add(combiner.logits(scores), truth)
        weights, values = metrics.by_group()
        return float(weights @ values[NDCG])

    return max(choices, key=ndcg)
