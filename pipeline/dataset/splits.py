"""Seeded choices about rows. Each depends on the row alone, never on who reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.features.histograms import scrambled

SPLITS = ("train", "valid", "test")
HELD_OUT = SPLITS[1:]
TRAIN = SPLITS.index("train")
# In place of a split's index: a training row that down-sampling leaves out; a row of a day that is not wanted; a late
# row of a group that began in an earlier split; and a row whose split is yet to be drawn.
DROPPED, EXCLUDED, UNSCORED, DRAWN = range(len(SPLITS), len(SPLITS) + 4)
# The drawn rows that were held out, as they are prepared a second time, for the towers to learn once they are scored.
CATCH_UP = "catch_up"
# A split by time leaves training at least this much of its share.
MIN_TRAINING_SHARE = 1 / 3

# Of train, valid and test; they add up to 1.
type Shares = tuple[float, ...]

_SPLIT_STREAM, _ORDER_STREAM, _SAMPLING_STREAM, UNSEEN_STREAM, GROUP_STREAM = range(5)


def uniform(rows: NDArray[np.int64], *seed: int) -> NDArray[np.float64]:
    offset = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return (scrambled(rows, offset) >> 11) / 2.0**53


def shuffled_order(rows: NDArray[np.int64], seed: int) -> NDArray[np.intp]:
    return np.argsort(uniform(rows, seed, _ORDER_STREAM))


def only(split: str) -> Shares:
    return tuple(float(name == split) for name in SPLITS)


@dataclass(frozen=True)
class SplitRule:
    """Deals units of rows into splits at random: by `shares[0]` before the first of `cuts`, and so on."""

    shares: list[Shares]
    cuts: list[int]
    seed: int
    # The column that dates the rows, and the one that `cuts` are times of.
    dated_by: str | None = None
    cut_by: str | None = None
    unit: Literal["row", "copy", "group", "file"] = "row"
    # For valid and for test, the groups that began in an earlier split.
    straddling: Sequence[NDArray[np.int64]] = ()

    def assign(self, units: NDArray[np.int64], seconds: NDArray[np.int64] | None) -> NDArray:
        periods = 0 if seconds is None else np.searchsorted(self.cuts, seconds, side="right")
        bounds = np.cumsum(self.shares, axis=1)[periods, :-1]
        splits = (uniform(units, self.seed, _SPLIT_STREAM)[:, None] >= bounds).sum(axis=1)
        for split, groups in enumerate(self.straddling, 1):
            splits[(splits == split) & np.isin(units, groups)] = UNSCORED
        return splits

    def describe(self, group: str | None) -> str:
        if self.cut_by:
            return f"time, in {self.cut_by!r}" + (f", with each {group!r} whole" if self.straddling else "")
        return {
            "row": "row, at random",
            "copy": "row, at random, with the copies of a row together",
            "group": f"group, in {group!r}",
            "file": "file",
        }[self.unit]


def is_thinned(rows: NDArray[np.int64], labels: NDArray, seed: int, negative_rate: float) -> NDArray[np.bool_]:
    """Whether down-sampling keeps each row out of training."""
    if negative_rate == 1:
        return np.zeros(len(rows), bool)
    return (uniform(rows, seed, _SAMPLING_STREAM) >= negative_rate) & (labels == 0)


def cut_by_time(times: NDArray[np.int64], counts: NDArray, shares: Shares) -> tuple[list[Shares], list[int]] | None:
    """Gives the newest rows to test, and those before them to valid. Rows of one time stay together.

    If that leaves too little to train on, valid and test share the newest rows. None if even that does.
    """
    periods = [(only(split), share) for split, share in zip(SPLITS, shares, strict=True) if split in HELD_OUT and share]
    together = sum(share for _, share in periods)
    shared = [((0.0, *(share / together for share in shares[1:])), together)] if together else []
    for choice in (periods, shared):
        starts = [len(times)]
        for _, share in reversed(choice):
            starts.insert(0, _period_start(counts[: starts[0]], share * counts.sum()))
        if counts[: starts[0]].sum() >= MIN_TRAINING_SHARE * shares[0] * counts.sum():
            return [only("train"), *(dealt for dealt, _ in choice)], times[starts[:-1]].tolist()
    return None


def _period_start(counts: NDArray, wanted: float) -> int:
    """Where the last counts add up nearest to `wanted`, and to at least half of it."""
    sizes = counts[::-1].cumsum()[::-1]
    misses = np.where(sizes >= wanted / 2, np.abs(sizes - wanted), np.inf)
    return int(misses.argmin()) if len(misses) else 0
