"""What a column's counts of non-clicks and clicks say about it. `amounts` is [values, 2]."""

import numpy as np
from numpy.typing import NDArray

from pipeline.features.fields import bucket_starts

# A column is unique if a cell shares its value with fewer others than this, on average.
REPEATS = 0.05
ORDER_BUCKETS = 8
# So few numbers are learned as well one by one as by their order.
FEW_VALUES = 16
# The distinct values of an amount spread this much wider above their median than below.
SKEW = 1.8


def is_unique(counts: NDArray) -> bool:
    return bool(np.square(counts, dtype=np.float64).sum() < (1 + REPEATS) * counts.sum())


def is_unique_when_hashed(counts: NDArray) -> bool:
    """Unique ids fill rows as a Poisson law does, with a variance equal to the mean. Repeats add to it."""
    return bool(counts.var() < (1 + REPEATS + 4 * np.sqrt(2 / len(counts))) * counts.mean())


def order_matters(amounts: NDArray) -> bool:
    """Whether neighbours among these ascending values have like click rates, as counts do and ids do not.

    It is a random-effects analysis of variance, so that one frequent id with a rate of its own is no trend.
    """
    if len(amounts) <= FEW_VALUES or not amounts.sum(axis=0).all():
        return False
    counts = amounts.sum(axis=1).astype(np.float64)
    rate = amounts[:, 1].sum() / counts.sum()
    # In units of one row's standard deviation.
    effects = amounts[:, 1] / counts / np.sqrt(rate * (1 - rate))
    starts = bucket_starts(np.sqrt(counts), ORDER_BUCKETS)

    def by_range(values: NDArray) -> NDArray:
        return np.add.reduceat(values, starts)

    # How much the values in one range differ, beyond chance.
    squares = counts @ effects**2 - (by_range(counts * effects) ** 2 / by_range(counts)).sum()
    free, rows = len(counts) - len(starts), counts.sum() - (by_range(counts**2) / by_range(counts)).sum()
    variance = max(squares - free, 0) / rows
    weights = 1 / (1 / counts + variance)
    effects -= np.average(effects, weights=weights)
    by_ranges = (by_range(weights * effects) ** 2 / by_range(weights)).sum()
    places = np.log(np.arange(1, len(counts) + 1))
    places -= np.average(places, weights=weights)
    by_trend = (weights @ (places * effects)) ** 2 / (weights @ places**2)
    # Chance passes either bound about once in 10,000 times. Order must also explain a fair part of how values differ.
    is_beyond_chance = by_ranges > 30 or by_trend > 15
    return bool(is_beyond_chance and max(by_ranges, by_trend) > variance * weights.sum() / 8)


def spreads_as_amounts_do(numbers: NDArray, counts: NDArray) -> bool:
    """Serial numbers lie close together, and times far from zero."""
    low, high = numbers[np.searchsorted(counts.cumsum(), np.array([0.01, 0.99]) * counts.sum())]
    return bool(high - low > max(10 * counts.sum(), min(abs(low), abs(high)) / 4))


def is_skewed(numbers: NDArray) -> bool:
    """Whether these distinct values thin out upwards, as durations and counts do and serial or hashed ids do not."""
    low, middle, high = np.quantile(numbers, [0.1, 0.5, 0.9], method="nearest")
    return bool(high - middle > SKEW * (middle - low))


def signal(amounts: NDArray) -> float:
    """How much the values' click rates differ: chi-squared, less what chance gives."""
    amounts = amounts[amounts.any(axis=1)].astype(np.float64)
    counts, (others, clicks) = amounts.sum(axis=1), amounts.sum(axis=0) / amounts.sum()
    squares = (np.square(amounts[:, 1] - clicks * counts) / counts).sum()
    return float(squares / (others * clicks) - len(counts)) if others * clicks else 0.0
