"""Seeded choices about rows. Each depends on the row's number alone, never on who reads it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "valid", "test")
HELD_OUT = SPLITS[1:]

_SPLIT_STREAM, _ORDER_STREAM = 0, 1


def _uniform(rows: NDArray[np.int64], seed: int, stream: int) -> NDArray[np.float64]:
    """SplitMix64's output for each row, in [0, 1)."""
    offset = np.random.SeedSequence([seed, stream]).generate_state(1, np.uint64)
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + offset
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> 31)) >> 11) / 2.0**53


def shuffled_order(rows: NDArray[np.int64], seed: int) -> NDArray[np.intp]:
    return np.argsort(shuffle_keys(rows, seed))


def shuffle_keys(rows: NDArray[np.int64], seed: int) -> NDArray[np.float64]:
    return _uniform(rows, seed, _ORDER_STREAM)


@dataclass(frozen=True)
class SplitRule:
    """Deals one file's rows into splits."""

    # Of train, valid and test; they add up to 1.
    shares: tuple[float, ...]
    seed: int

    def masks(self, rows: NDArray[np.int64]) -> dict[str, NDArray[np.bool_]]:
        draws = _uniform(rows, self.seed, _SPLIT_STREAM)
        chosen = np.searchsorted(np.cumsum(self.shares[:-1]), draws, side="right")
        return {split: chosen == index for index, split in enumerate(SPLITS)}
