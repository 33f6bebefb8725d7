"""What each split holds, and whether the splits will do."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.sources import Sources
from pipeline.dataset.splits import DRAWN, DROPPED, HELD_OUT, SPLITS, TRAIN, UNSCORED
from pipeline.evaluation.truth import Truth
from pipeline.features.histograms import Histogram, from_ordered, to_ordered
from pipeline.models.labels import Label
from pipeline.objectives.task import Task
from pipeline.readers.times import describe_time
from pipeline.settings.data import DataSettings

MIN_HELD_OUT_ROWS = 10
HISTOGRAM_BINS = 2**16


def histogram_of(keys: NDArray[np.int64] | None = None) -> Histogram:
    """Its first column counts the rows."""
    histogram = Histogram(HISTOGRAM_BINS)
    if keys is not None:
        distinct, counts = np.unique(keys, return_counts=True)
        histogram.add(distinct, np.column_stack([counts, 0 * counts]))
    return histogram


class SplitSummary(TypedDict):
    """As report.json has it."""

    rows: int
    # Of the first label, if that is binary.
    clicks: int
    # For each label: its weighted mean; and its clicks or non-clicks, whichever are fewer, or its rows that are not 0.
    means: NotRequired[list[float]]
    events: NotRequired[list[float]]
    # The impressions, with data.trials.
    trials: NotRequired[int]
    # Its first and last time, if the log has times.
    period: NotRequired[list[str]]
    # The non-clicks that down-sampling left out of training.
    dropped: NotRequired[int]
    # Rows after the training rows whose groups began in an earlier split. The catch-up alone has them.
    unscored: NotRequired[int]


@dataclass(frozen=True)
class SplitCounts:
    # [split, or what stands in place of one; rows, impressions, weight]
    totals: NDArray[np.float64]
    # [the same; label; impressions or weight; all of it, or times the label]
    # Impressions take any amount but 0 for a click.
    sums: NDArray[np.float64]
    # [split, label, least and greatest], of the rows with weight.
    ranges: NDArray[np.float64]
    # By the label's place.
    training_labels: dict[int, Histogram]
    catch_up_rows: int = 0
    # [split, first and last]
    times: NDArray[np.float64] = field(default_factory=lambda: np.full((len(SPLITS), 2), np.nan))
    training_times: Histogram = field(default_factory=histogram_of)

    def __add__(self, other: SplitCounts) -> SplitCounts:
        self.training_times.merge(other.training_times)
        for place, histogram in self.training_labels.items():
            histogram.merge(other.training_labels[place])
        return SplitCounts(
            self.totals + other.totals,
            self.sums + other.sums,
            _widest(self.ranges, other.ranges),
            self.training_labels,
            self.catch_up_rows + other.catch_up_rows,
            _widest(self.times, other.times),
            self.training_times,
        )

    @classmethod
    def zero(cls, data: DataSettings) -> SplitCounts:
        truth = Truth(np.empty((0, len(data.labels))), np.empty(0))
        return cls.of(np.empty(0, np.intp), truth, np.empty(0, bool), data)

    @classmethod
    def of(cls, splits: NDArray, truth: Truth, is_caught_up: NDArray[np.bool_], data: DataSettings) -> SplitCounts:
        sums, ranges, histograms = [], np.full((len(SPLITS), len(data.labels), 2), np.nan), {}
        for place, objective in enumerate(data.objectives):
            known, own = truth.of_label(place)
            counted = np.ones(len(own.labels)) if own.trials is None else own.trials
            clicks = counted * (own.labels if objective == "binary" else own.labels != 0)
            parts = (counted, clicks), (own.amounts, own.amounts * own.labels)
            sums.append([[np.bincount(splits[known], part, DRAWN) for part in pair] for pair in parts])
            _note_ranges(ranges[:, place], np.where(own.amounts > 0, splits[known], DRAWN), own.labels)
            histograms[place] = histogram_of(to_ordered(own.labels[splits[known] == TRAIN]))
        totals = np.column_stack([np.bincount(splits, one, DRAWN) for one in (None, truth.trials, truth.amounts)])
        return cls(totals, np.moveaxis(np.array(sums, np.float64), -1, 0), ranges, histograms, int(is_caught_up.sum()))

    def note_periods(self, splits: NDArray, seconds: NDArray[np.int64]) -> None:
        _note_ranges(self.times, splits, seconds)

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.totals[:, 0].astype(np.int64)

    def means(self, split: int = TRAIN) -> list[float]:
        return (self.sums[split, :, 1, 1] / self.sums[split, :, 1, 0]).tolist()

    def mean_weights(self) -> NDArray[np.float64]:
        """Of an impression."""
        return self.totals[:, 2] / np.where(self.totals[:, 1] > 0, self.totals[:, 1], 1)

    def fitted_labels(self, data: DataSettings) -> list[Label]:
        labels = data.labels
        for place, histogram in self.training_labels.items():
            keys, amounts = histogram.totals()
            labels[place] = Task(labels).objectives[place].fitted(from_ordered(keys), amounts[:, 0])
        return labels

    def problem(self, sources: Sources, data: DataSettings) -> str | None:
        """Why these splits will not do, if they will not."""
        problems = (
            (self._binary_problem if label.objective == "binary" else self._amount_problem)(place, sources, data)
            for place, label in enumerate(data.labels)
        )
        return next(filter(None, problems), None)

    def _binary_problem(self, place: int, sources: Sources, data: DataSettings) -> str | None:
        name, (count, clicks) = data.label_columns[place], self.sums[:, place, 0].sum(axis=0)
        if count and clicks in (0, count):
            return (
                f"Column {name!r} of {sources.describe('train')} holds one class only "
                f"({int(clicks > 0)}); both classes are needed."
            )
        for split, ((count, clicks), (weight, clicked)) in zip(SPLITS, self.sums[:, place], strict=False):
            if not 0 < clicks < count or (split in HELD_OUT and count < MIN_HELD_OUT_ROWS):
                return (
                    f"The {split} split of {sources.describe(split)} is too small to evaluate: it has "
                    f"{count:,.0f} rows and {clicks:,.0f} clicks in {name!r}. "
                    f"Each split needs both classes, and a held-out one {MIN_HELD_OUT_ROWS} rows."
                )
            if not 0 < clicked < weight:
                return (
                    f"Column {data.weight!r} of {sources.describe(split)} holds 0 for every row with label "
                    f"{int(clicked == 0 < weight)} in the {split} split; both classes need weight."
                )
        return None

    def _amount_problem(self, place: int, sources: Sources, data: DataSettings) -> str | None:
        for split, sums, (least, greatest) in zip(SPLITS, self.sums[:, place], self.ranges[:, place], strict=False):
            if not least < greatest or (split in HELD_OUT and sums[0, 0] < MIN_HELD_OUT_ROWS):
                return (
                    f"The {split} split of {sources.describe(split)} cannot be evaluated: it has {sums[0, 0]:,.0f} "
                    f"rows with {data.label_columns[place]!r}. Each split needs a label that varies, and a held-out "
                    f"one {MIN_HELD_OUT_ROWS} rows" + (", in groups that no other split has." if data.ranks else ".")
                )
        return None

    def describe(self, data: DataSettings) -> dict[str, SplitSummary]:
        splits, is_binary = dict[str, SplitSummary](), np.array(data.objectives) == "binary"
        for index, (split, times) in enumerate(zip(SPLITS, self.times, strict=True)):
            counts, clicks = self.sums[index, :, 0].T
            splits[split] = {"rows": int(self.rows[index]), "clicks": round(clicks[0] * is_binary[0])}
            splits[split]["means"] = self.means(index)
            splits[split]["events"] = np.minimum(clicks, np.where(is_binary, counts - clicks, counts / 2)).tolist()
            if data.trials:
                splits[split]["trials"] = round(self.totals[index, 1])
            if not np.isnan(times).any():
                splits[split]["period"] = [describe_time(int(time)) for time in times]
        splits["train"]["dropped"] = int(self.rows[DROPPED])
        if unscored := int(self.rows[UNSCORED]):
            splits["test"]["unscored"] = unscored
        return splits


def _note_ranges(ranges: NDArray, splits: NDArray, values: NDArray) -> None:
    for split, ends in enumerate(ranges):
        if len(own := values[splits == split]):
            ends[:] = own.min(), own.max()


def _widest(first: NDArray, second: NDArray) -> NDArray:
    return np.stack([np.fmin(first[..., 0], second[..., 0]), np.fmax(first[..., 1], second[..., 1])], axis=-1)
