"""The training rows' periods, and the past rates that each row gets from the periods before its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.classes import past_amounts
from pipeline.dataset.staging import StagedBlock
from pipeline.features.fields import bucket_starts
from pipeline.features.histograms import Histogram, scrambled, sum_runs
from pipeline.features.past_rates import PastCount, PastRate, fit_in_order
from pipeline.models.labels import Label
from pipeline.readers.times import DAY
from pipeline.settings.data import DataSettings, cross_name
from pipeline.storage import fingerprint
from pipeline.temporary import temporary_folder

# With fewer periods, too many rows would have no past. With more, the first would fade.
LEAST_PERIODS, MOST_PERIODS = 4, 16


@dataclass(frozen=True)
class Periods:
    # The first second of each but the first.
    cuts: NDArray[np.int64]
    # Where there are too few times, the rows of each are dealt into so many periods.
    folds: int

    @classmethod
    def of(cls, times: Histogram) -> Periods:
        """Whole days, if there are enough: a model is to score a day of which it has seen nothing."""
        seconds, amounts = times.totals()
        days, by_day = sum_runs(seconds // DAY * DAY, amounts)
        if len(days) >= LEAST_PERIODS:
            starts = days if len(days) <= MOST_PERIODS else days[bucket_starts(by_day[:, 0], MOST_PERIODS)]
        else:
            starts = seconds[bucket_starts(amounts[:, 0], 2 * LEAST_PERIODS)]
        return cls(starts[1:], -(-LEAST_PERIODS // len(starts)))

    def __len__(self) -> int:
        return (len(self.cuts) + 1) * self.folds

    def of_rows(self, block: StagedBlock) -> NDArray:
        periods = np.searchsorted(self.cuts, block.get("seconds"), "right")
        if self.folds == 1:
            return periods
        return periods * self.folds + (scrambled(block.get("units")) % np.uint64(self.folds)).astype(np.int64)


@dataclass(frozen=True)
class OrderedRates:
    """A column's fields, and the file of their values in the training rows."""

    fields: list[PastRate]
    path: UPath
    # By block: the bytes of its rows.
    extents: dict[str, tuple[int, int]]

    def values(self, block: StagedBlock) -> NDArray[np.float32]:
        """[fields, the block's training rows]"""
        start, end = self.extents[block.path.name]
        content = self.path.fs.cat_file(self.path.path, start=start, end=end) if end > start else b""
        return np.frombuffer(content, np.float32).reshape(-1, len(self.fields)).T


def fit_past_rates(
    work: tuple[Sequence[str], int],
    blocks: Sequence[StagedBlock],
    periods: Periods,
    labels: Sequence[Label],
    data: DataSettings,
) -> OrderedRates:
    """Of one column or the cross of two, for one label. Only a column's first label has counts."""
    (columns, place), sizes = work, list[int]()
    name, amounts = cross_name(columns), partial(_training_amounts, labels=labels, place=place, data=data)
    overall, rows = np.zeros(2), 0
    for own in map(amounts, blocks):
        overall, rows = overall + own.sum(axis=0), rows + len(own)
    kinds = [PastRate, PastCount] if len(columns) == 1 and not place else [PastRate]
    fields = [kind.empty(name, overall, rows, place) for kind in kinds]

    def training_rows() -> Iterator[list[NDArray]]:
        for block in blocks:
            sizes.append(len(chosen := np.flatnonzero(block.roles() < 2)))
            if len(chosen):
                yield [block.crossed(columns).row_keys()[chosen], *amounts(block).T, periods.of_rows(block)[chosen]]

    path = blocks[0].path.with_name(f"{fingerprint(name, place)}.rates")
    with temporary_folder() as scratch, path.open("wb") as stream:
        fields, values = fit_in_order(fields, training_rows(), len(periods), data.max_vocabulary, Path(scratch))
        bounds = [0, *accumulate(sizes)]
        for start, stop in pairwise(bounds):
            stream.write(values[start:stop].tobytes())
    extents = pairwise(4 * len(fields) * bound for bound in bounds)
    return OrderedRates(fields, path, dict(zip((block.path.name for block in blocks), extents, strict=True)))


def _training_amounts(block: StagedBlock, labels: Sequence[Label], place: int, data: DataSettings) -> NDArray:
    return past_amounts(block, labels, place, data)[block.roles() < 2]
