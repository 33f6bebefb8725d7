"""What a day of a log is like, and whether it is like the days before it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from pipeline.dataset.manifest import DayStats
from pipeline.evaluation.truth import Truth
from pipeline.models.labels import Label
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.settings.daily import CheckSettings

# A change must also be this many standard errors, so that a small day is not stopped for its noise.
STANDARD_ERRORS = 3
# How many of the last good days say what is usual.
HISTORY_DAYS = 14


@dataclass
class DayTotals:
    # Of the live model, on the newest day, and on a sample of any other.
    live: TaskMetrics
    rows: int = 0
    missing: Counter[str] = field(default_factory=Counter)
    # As DayStats has them.
    labels: dict[str, tuple[float, float, float, float]] = field(default_factory=dict)

    def count(self, truth: Truth, columns: Sequence[str]) -> None:
        self.rows += len(truth.labels)
        for place, name in enumerate(columns):
            own = truth.of_label(place)[1]
            trials = np.ones(len(own.labels)) if own.trials is None else own.trials
            sums = [float(trials @ own.labels**power) for power in range(3)]
            self._add(name, (sums[0], sums[1], sums[2], float(own.labels.min(initial=0))))

    def _add(self, name: str, more: tuple[float, float, float, float]) -> None:
        count, total, squares, least = self.labels.get(name, (0, 0, 0, 0))
        self.labels[name] = count + more[0], total + more[1], squares + more[2], min(least, more[3])

    def merge(self, other: DayTotals) -> None:
        self.rows += other.rows
        self.missing.update(other.missing)
        self.live.merge(other.live)
        for name, sums in other.labels.items():
            self._add(name, sums)

    def stats(self) -> DayStats:
        missing = {name: count / self.rows for name, count in self.missing.items()}
        return DayStats(self.rows, round(next(iter(self.labels.values()))[1]), missing, self.labels)


def _sums(day: DayStats, label: Label, is_alone: bool) -> tuple[float, ...] | None:
    """A lone label may have been renamed."""
    if is_alone and len(day.labels) < 2:
        return next(iter(day.labels.values()), (day.rows, day.clicks, day.clicks, 0))
    return day.labels.get(label.column)


def _rate_change(own: Sequence[float], usual: Sequence[Sequence[float]], factor: float) -> str | None:
    def log_odds(count: float, clicks: float, *_: float) -> float:
        return math.log((clicks + 0.5) / (count - clicks + 0.5))

    before = median(log_odds(*day) for day in usual)
    rate = 1 / (1 + math.exp(-before))
    if abs(log_odds(*own) - before) > max(math.log(factor), STANDARD_ERRORS / math.sqrt(own[0] * rate * (1 - rate))):
        return f"is {own[1] / own[0]:.2%}, where {rate:.2%} is usual"
    return None


def _mean_change(own: Sequence[float], usual: Sequence[Sequence[float]], factor: float) -> str | None:
    """A label that may be negative has a mean that may be near zero, so its deviation is the measure."""
    mean, before = own[1] / own[0], median(total / count for count, total, *_ in usual)
    deviation = math.sqrt(max(median(squares / count - (total / count) ** 2 for count, total, squares, _ in usual), 0))
    size = max(min(abs(mean), abs(before)), deviation * any(least < 0 for *_, least in usual))
    if abs(mean - before) > max((factor - 1) * size, STANDARD_ERRORS * deviation / math.sqrt(own[0])):
        return f"is {mean:.4g}, where {before:.4g} is usual"
    return None


def change(day: DayStats, usual: Sequence[DayStats], labels: Sequence[Label], checks: CheckSettings) -> str | None:
    """How the day differs too much from the usual ones, if it does."""
    if day.rows < checks.min_rows * (rows := median(other.rows for other in usual)):
        return f"it has {day.rows:,} rows, where {rows:,.0f} are usual (checks.min_rows)"
    for label in labels:
        own, is_binary = day.labels[label.column], label.objective == "binary"
        before = [sums for other in usual if (sums := _sums(other, label, len(labels) == 1)) and sums[0]]
        if (
            own[0]
            and before
            and (found := (_rate_change if is_binary else _mean_change)(own, before, checks.click_odds))
        ):
            what = "click rate" if is_binary and len(labels) == 1 else f"mean of {label.column!r}"
            return f"its {what} {found} (checks.click_odds)"
    for name, share in day.missing.items():
        earlier = median([other.missing[name] for other in usual if name in other.missing] or [share])
        if share - earlier > max(checks.null_rise, STANDARD_ERRORS / 2 / math.sqrt(day.rows)):
            found = f"is missing in {share:.1%} of its rows, where {earlier:.1%} is usual"
            return f"column {name!r} {found} (checks.null_rise)"
    return None


def collapse(live: TaskMetrics, task: Task, expected: Mapping[str, Any], checks: CheckSettings) -> str | None:
    """Says so if the live model has lost most of its skill on a day. `expected` is what it scored on its own."""
    result = live.result()
    for (prefix, one), (now, error), (before, _) in zip(task, task.skills(result), task.skills(expected), strict=True):
        if (
            before > 0
            and result.get(prefix + one.skill) is not None
            and now + STANDARD_ERRORS * error < checks.min_lift * before
        ):
            return (
                f"the live model's {task.shown().get(prefix + one.skill, prefix + one.skill)} on it is "
                f"{now + one.chance:.3f}, down from {before + one.chance:.3f}, so its labels or "
                "features no longer mean what they did (checks.min_lift)"
            )
    return None
