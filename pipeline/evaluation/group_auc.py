"""AUC within each group, such as a user's rows, averaged by the groups' weight."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.features.histograms import by_label, run_starts, scrambled

# Rows are sorted in partitions of about this size.
PARTITION_ROWS = 2**21
RECORD = np.dtype([("group", np.int64), ("logit", np.float32), ("weight", np.float32), ("label", np.float32)])


class GroupAuc:
    """Takes about `rows` rows in any order, and keeps them in `folder`, so that memory stays bounded."""

    def __init__(self, folder: Path, rows: int) -> None:
        self._folder, self._partitions = folder, rows // PARTITION_ROWS + 1
        folder.mkdir(exist_ok=True)

    def add(self, groups: NDArray[np.int64], logits: NDArray, labels: NDArray, weights: NDArray) -> None:
        records = np.rec.fromarrays([groups, logits, weights, labels], RECORD)
        partitions = (scrambled(groups) % np.uint64(self._partitions)).astype(np.int64)
        order = np.argsort(partitions)
        starts = run_starts(partitions[order])
        for partition, chosen in zip(partitions[order[starts]], np.split(order, starts)[1:], strict=True):
            with (self._folder / str(partition)).open("ab") as stream:
                stream.write(records[chosen].tobytes())

    def result(self) -> dict[str, float | None]:
        """Only groups with both classes have an AUC."""
        sums = np.zeros(3)
        for aucs, weights in (by_group(np.fromfile(path, RECORD)) for path in sorted(self._folder.iterdir())):
            sums += aucs @ weights, weights.sum(), np.count_nonzero(weights)
        weighted, weight, groups = sums.tolist()
        return {"group_auc": weighted / weight if groups else None, "groups": int(groups)}


def by_group(records: NDArray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each group's AUC, and its weight: none, unless it has both classes."""
    records = records[np.lexsort([records["logit"], records["group"]])]
    ties = np.union1d(run_starts(records["group"]), run_starts(records["logit"]))
    amounts = np.add.reduceat(by_label(records["label"], records["weight"]), ties)
    starts = run_starts(records["group"][ties])
    lengths, totals = np.diff(starts, append=len(ties)), np.add.reduceat(amounts, starts)
    has_both = (totals > 0).all(axis=1)
    # As shares of their group, so that a light group loses no digits to a heavy one before it.
    others, clicks = (amounts / np.where(totals > 0, totals, 1).repeat(lengths, axis=0)).T
    below = others.cumsum() - others
    aucs = np.add.reduceat(clicks * (below - below[starts].repeat(lengths) + others / 2), starts)
    return aucs, totals.sum(axis=1) * has_both
