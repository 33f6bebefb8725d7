"""Fitted maps from one column's values to the rows of one table."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.features.histograms import run_starts, scrambled
from pipeline.models.schema import FeatureKind
from pipeline.readers.cells import Cells
from pipeline.readers.times import hours, weekdays

UNSEEN_ROW = MISSING_ROW = 0
# The smallest value that a numeric field takes: its logarithm must stay moderate.
VALUE_FLOOR = 0.001
QUANTILES = 1024
SQUASH_BOUND = 1e3
# From so many, searching in order pays: it spares a large vocabulary most cache misses.
SORTED_READINGS = 256
CLOCK = {"hour": hours, "weekday": weekdays}

# What a field takes from its column's cells.
type Reading = Literal["id", "hour", "weekday", "number", "number or text", "vector"]


@dataclass(frozen=True)
class Field:
    # Its name in a stored model, and what it gives a tower unless its column holds lists.
    kind: ClassVar[str]
    feature_kind: ClassVar[FeatureKind] = "id"

    column: str
    reading: Reading
    # Training occurrences of each table row. After a warm start, older ones count for less.
    counts: NDArray

    def read(self, cells: Cells) -> NDArray:
        if self.reading in CLOCK:
            return CLOCK[self.reading](cells.seconds())
        return cells.keys() if self.reading == "id" else cells.numbers(takes_text=self.reading == "number or text")

    def rows(self, readings: NDArray) -> NDArray:
        raise NotImplementedError

    def scales(self, readings: NDArray) -> NDArray:
        """Of a field that gives a number, in (0, 1], or a vector."""
        raise NotImplementedError


@dataclass(frozen=True)
class Categorical(Field):
    """Row 0 serves rare and unseen ids. Each other row serves one key; missing is a key like any other."""

    kind = "categorical"

    # Ascending. keys[i] has row i + 1 or, once ids have come and gone, row key_rows[i].
    keys: NDArray[np.int64]
    key_rows: NDArray[np.int32] | None = None

    def rows(self, readings: NDArray) -> NDArray:
        slots, is_known = find(self.keys, readings)
        return np.where(is_known, slots + 1 if self.key_rows is None else self.key_rows[slots], UNSEEN_ROW)


def find(keys: NDArray[np.int64], readings: NDArray) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Each reading's place among the ascending keys, and whether it is there."""
    if len(readings) < SORTED_READINGS:
        slots = keys[:-1].searchsorted(readings)
    else:
        slots = np.empty_like(order := readings.argsort())
        slots[order] = keys[:-1].searchsorted(readings[order])
    return slots, keys[slots] == readings


def most_frequent(counts: NDArray, above: float, limit: int) -> NDArray[np.intp]:
    """The ascending places of up to `limit` counts that exceed `above`. At least one, so no vocabulary is empty."""
    chosen = np.flatnonzero(counts > above)
    if len(chosen) > limit:
        return np.sort(chosen[np.argsort(-counts[chosen], kind="stable")[:limit]])
    return chosen if len(chosen) else counts.argmax(keepdims=True)


@dataclass(frozen=True)
class Hashed(Field):
    """Any id has a row, the same in every process and release, which it may share with others."""

    kind = "hashed"

    def rows(self, readings: NDArray) -> NDArray:
        return hashed_rows(readings, len(self.counts))


def hashed_rows(keys: NDArray[np.int64], rows: int) -> NDArray[np.int64]:
    return (scrambled(keys) % np.uint64(rows)).view(np.int64)


@dataclass(frozen=True)
class Numeric(Field):
    """Row 1 serves numbers, scaled by their rank among training values. Row 0 serves missing cells.

    Ranks keep the order of zero, negative and huge inputs, and are positive, as a logarithm needs.
    """

    kind = "numeric"
    feature_kind = "number"

    # The rank map is linear between these ascending points, and flat outside them.
    knots: NDArray[np.float64]
    ranks: NDArray[np.float64]

    @classmethod
    def fit(cls, column: str, reading: Reading, numbers: NDArray, counts: NDArray, missing: int) -> Self:
        """From ascending numbers, and how often each occurs."""
        starts = run_starts(_squash(numbers))
        knots, counts = _squash(numbers[starts]), np.add.reduceat(counts, starts)
        chosen = np.unique(np.searchsorted(counts.cumsum(), np.linspace(1, counts.sum(), QUANTILES).round()))
        ranks = VALUE_FLOOR + (1 - VALUE_FLOOR) * _ranks(counts)
        return cls(column, reading, np.array([missing, counts.sum()]), knots[chosen], ranks[chosen])

    def rows(self, readings: NDArray) -> NDArray:
        # A field that was never missing in training has learned nothing for that row.
        return ~np.isnan(readings) | (self.counts[MISSING_ROW] == 0)

    def scales(self, readings: NDArray) -> NDArray:
        return np.where(np.isnan(readings), 0.5, np.interp(_squash(readings), self.knots, self.ranks))


@dataclass(frozen=True)
class Bucketed(Field):
    """Each range of numbers has a row, and about as many training values as the next. Row 0 serves missing cells."""

    kind = "buckets"

    # The least number of each bucket but the first.
    edges: NDArray[np.float64]

    @classmethod
    def fit(cls, column: str, numbers: NDArray, counts: NDArray, missing: int, buckets: int) -> Self:
        starts = bucket_starts(counts, buckets)
        return cls(column, "number", np.append(missing, np.add.reduceat(counts, starts)), numbers[starts[1:]])

    @property
    def missing_row(self) -> int:
        """The median's, if training had no missing cell."""
        median = np.searchsorted(self.counts.cumsum(), self.counts.sum() / 2)
        return MISSING_ROW if self.counts[MISSING_ROW] else int(median)

    def rows(self, readings: NDArray) -> NDArray:
        return np.where(np.isnan(readings), self.missing_row, np.searchsorted(self.edges, readings, "right") + 1)


def bucket_starts(counts: NDArray, buckets: int) -> NDArray[np.intp]:
    """Cuts ascending values into at most `buckets` runs of about equal count."""
    return run_starts((_ranks(counts) * buckets).astype(int))


def _ranks(counts: NDArray) -> NDArray[np.float64]:
    return (counts.cumsum() - counts / 2) / counts.sum()


def _squash(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Monotone, and small enough that no difference between two results overflows."""
    return np.arcsinh(numbers).clip(-SQUASH_BOUND, SQUASH_BOUND)
