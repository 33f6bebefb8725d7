"""What a day of a log is like, and whether it is like the days before it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from pipeline.dataset.manifest import DayStats
from pipeline.evaluation.metrics import Metrics, auc
from pipeline.settings.daily import CheckSettings

# A change must also be this many standard errors, so that a small day is not stopped for its noise.
STANDARD_ERRORS = 3
# How many of the last good days say what is usual.
HISTORY_DAYS = 14


def _log_odds(day: DayStats) -> float:
    return math.log((day.clicks + 0.5) / (day.rows - day.clicks + 0.5))


@dataclass
class DayTotals:
    rows: int = 0
    clicks: int = 0
    missing: Counter[str] = field(default_factory=Counter)
    # Of the live model, on the newest day, and on a sample of any other.
    live: Metrics = field(default_factory=Metrics)

    def merge(self, other: DayTotals) -> None:
        self.rows += other.rows
        self.clicks += other.clicks
        self.missing.update(other.missing)
        self.live.merge(other.live)

    def stats(self) -> DayStats:
        return DayStats(self.rows, self.clicks, {name: count / self.rows for name, count in self.missing.items()})


def change(day: DayStats, usual: Sequence[DayStats], checks: CheckSettings) -> str | None:
    """How the day differs too much from the usual ones, if it does."""
    if day.rows < checks.min_rows * (rows := median(other.rows for other in usual)):
        return f"it has {day.rows:,} rows, where {rows:,.0f} are usual (checks.min_rows)"
    log_odds = median(map(_log_odds, usual))
    rate = 1 / (1 + math.exp(-log_odds))
    noise = STANDARD_ERRORS / math.sqrt(day.rows * rate * (1 - rate))
    if abs(_log_odds(day) - log_odds) > max(math.log(checks.click_odds), noise):
        return f"its click rate is {day.clicks / day.rows:.2%}, where {rate:.2%} is usual (checks.click_odds)"
    for name, share in day.missing.items():
        before = median([other.missing[name] for other in usual if name in other.missing] or [share])
        if share - before > max(checks.null_rise, STANDARD_ERRORS / 2 / math.sqrt(day.rows)):
            return (
                f"column {name!r} is missing in {share:.1%} of its rows, where {before:.1%} is usual (checks.null_rise)"
            )
    return None


def collapse(live: Metrics, live_auc: float, checks: CheckSettings) -> str | None:
    """Says so if the live model has lost most of its skill on a day. `live_auc` is what it scored on its own."""
    _, amounts = live.scores.totals()
    if live_auc <= 0.5 or not live.has_both_classes:
        return None
    if auc(amounts) + STANDARD_ERRORS * live.auc_error() < 0.5 + checks.min_lift * (live_auc - 0.5):
        return (
            f"the live model's AUC on it is {auc(amounts):.3f}, down from {live_auc:.3f}, so its labels or "
            "features no longer mean what they did (checks.min_lift)"
        )
    return None
