"""What a row is, apart from its features: its label, weight, time and split. And whether the splits will do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.sources import Sources
from pipeline.dataset.splits import DRAWN, DROPPED, HELD_OUT, SPLITS, TRAIN, UNSCORED
from pipeline.errors import CellError, UserError
from pipeline.features.histograms import Histogram
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span, path_of_row
from pipeline.readers.times import describe_time
from pipeline.settings.data import DataSettings

MIN_HELD_OUT_ROWS = 10
TIME_BINS = 2**16


@dataclass(frozen=True)
class Targets:
    # As written: 1, 0 or -1.
    labels: NDArray[np.int8]
    weights: NDArray[np.float64] | None
    seconds: NDArray[np.int64] | None

    @property
    def all_weights(self) -> NDArray[np.float64]:
        return np.ones(len(self.labels)) if self.weights is None else self.weights

    @classmethod
    def read(cls, columns: Mapping[str, Cells], data: DataSettings) -> Targets:
        for role, name in data.targets.items():
            if columns[name].lengths is not None:
                raise CellError(f"Column {name!r} holds lists, and data.{role} needs one value in each row.")
        label, weights, seconds = columns[data.label_column], None, None
        if data.weight:
            weights = columns[data.weight].weights()[columns[data.weight].positions]
        if data.date:
            date = columns[data.date]
            date.refuse(date.is_no_time(), "holds {}; every row needs a time in data.date.")
            seconds = date.seconds()[date.positions]
        return cls(label.labels()[label.positions], weights, seconds)


@dataclass
class TargetSummary:
    """What must hold for the labels of all files together."""

    # A file that holds each label.
    label_files: dict[int, str] = field(default_factory=dict)

    def observe(self, targets: Targets, spans: Sequence[Span]) -> None:
        for label in (-1, 0):
            if (is_label := targets.labels == label).any():
                self.label_files.setdefault(label, path_of_row(spans, int(is_label.argmax())))

    def merge(self, other: TargetSummary, data: DataSettings) -> None:
        self.label_files = other.label_files | self.label_files
        if len(self.label_files) > 1:
            raise UserError(
                f"Column {data.label_column!r} holds both -1 and 0, in {self.label_files[-1]} and "
                f"{self.label_files[0]}; labels must have two values."
            )


def time_histogram(seconds: NDArray[np.int64] | None = None) -> Histogram:
    """Its first column counts the rows."""
    histogram = Histogram(TIME_BINS)
    if seconds is not None:
        times, counts = np.unique(seconds, return_counts=True)
        histogram.add(times, np.column_stack([counts, 0 * counts]))
    return histogram


class SplitSummary(TypedDict):
    """As report.json has it."""

    rows: int
    clicks: int
    # Its first and last time, if the log has times.
    period: NotRequired[list[str]]
    # The non-clicks that down-sampling left out of training.
    dropped: NotRequired[int]
    # Rows after the training rows whose groups began in an earlier split. The catch-up alone has them.
    unscored: NotRequired[int]


@dataclass(frozen=True)
class SplitCounts:
    # [split, or what stands in place of one; label]
    rows: NDArray[np.int64]
    weights: NDArray[np.float64]
    catch_up_rows: int = 0
    # [split, first and last]
    times: NDArray[np.float64] = field(default_factory=lambda: np.full((len(SPLITS), 2), np.nan))
    training_times: Histogram = field(default_factory=time_histogram)

    def __add__(self, other: SplitCounts) -> SplitCounts:
        ends = np.fmin(self.times[:, 0], other.times[:, 0]), np.fmax(self.times[:, 1], other.times[:, 1])
        self.training_times.merge(other.training_times)
        sums = self.rows + other.rows, self.weights + other.weights, self.catch_up_rows + other.catch_up_rows
        return SplitCounts(*sums, np.column_stack(ends), self.training_times)

    @classmethod
    def zero(cls) -> SplitCounts:
        return cls(np.zeros((DRAWN, 2), np.int64), np.zeros((DRAWN, 2)))

    @classmethod
    def of(cls, splits: NDArray, targets: Targets, is_caught_up: NDArray[np.bool_]) -> SplitCounts:
        roles = 2 * splits + targets.labels.clip(min=0)
        rows, weights = (np.bincount(roles, one, 2 * DRAWN).reshape(-1, 2) for one in (None, targets.weights))
        return cls(rows.astype(np.int64), weights.astype(np.float64), int(is_caught_up.sum()))

    def note_periods(self, splits: NDArray, seconds: NDArray[np.int64]) -> None:
        for split, ends in enumerate(self.times):
            if len(times := seconds[splits == split]):
                ends[:] = times.min(), times.max()

    @property
    def click_rate(self) -> float:
        """Of the training rows."""
        return float(self.weights[TRAIN, 1] / self.weights[TRAIN].sum())

    def mean_weights(self) -> NDArray[np.float64]:
        return self.weights.sum(axis=1) / self.rows.sum(axis=1).clip(min=1)

    def problem(self, sources: Sources, data: DataSettings) -> str | None:
        """Why these splits will not do, if they will not."""
        others, clicks = self.rows.sum(axis=0)
        if (others == 0) != (clicks == 0):
            return (
                f"Column {data.label_column!r} of {sources.describe('train')} holds one class only "
                f"({int(clicks > 0)}); both classes are needed."
            )
        for split, (others, clicks), weights in zip(SPLITS, self.rows, self.weights, strict=False):
            if not (others and clicks) or (split in HELD_OUT and others + clicks < MIN_HELD_OUT_ROWS):
                return (
                    f"The {split} split of {sources.describe(split)} is too small to evaluate: it has "
                    f"{others + clicks:,} rows and {clicks:,} clicks in {data.label_column!r}. "
                    f"Each split needs both classes, and a held-out one {MIN_HELD_OUT_ROWS} rows."
                )
            if not weights.all():
                return (
                    f"Column {data.weight!r} of {sources.describe(split)} holds 0 for every row with label "
                    f"{int(weights.argmin())} in the {split} split; both classes need weight."
                )
        return None

    def describe(self) -> dict[str, SplitSummary]:
        splits: dict[str, SplitSummary] = {}
        for split, rows, times in zip(SPLITS, self.rows.tolist(), self.times, strict=False):
            splits[split] = {"rows": sum(rows), "clicks": rows[1]}
            if not np.isnan(times).any():
                splits[split]["period"] = [describe_time(int(time)) for time in times]
        splits["train"]["dropped"] = int(self.rows[DROPPED].sum())
        if unscored := int(self.rows[UNSCORED].sum()):
            splits["test"]["unscored"] = unscored
        return splits
