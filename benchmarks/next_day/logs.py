"""Public logs, each cut into periods that stand for days."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

LABEL = "click"
KUAIRAND_OUTCOMES = [
    *("long_view", "is_like", "is_follow", "is_comment", "is_forward", "is_hate", "is_profile_enter"),
    *("play_time_ms", "profile_stay_time", "comment_stay_time"),
]


@dataclass(frozen=True)
class Log:
    rows: pd.DataFrame
    # Of each row, from 0.
    days: pd.Series
    # So many of the last days are reported. Defaults are chosen on the days before them.
    reported: int
    # What a user would tell afnplus beside the label and the date.
    overrides: Sequence[str] = ()
    # What only the peers are told: which columns are amounts, and which are of no use.
    numbers: Sequence[str] = ()
    useless: Sequence[str] = ()

    @property
    def reported_days(self) -> range:
        return range(self.days.max() + 1 - self.reported, self.days.max() + 1)


def _numbered(periods: pd.Series) -> pd.Series:
    return periods.rank(method="dense").astype(int) - 1


def kuairand(root: Path) -> Log:
    rows = pd.read_parquet(root / "kuairand-pure" / "days").drop(columns=KUAIRAND_OUTCOMES)
    rows["tag"] = rows["tag"].fillna("").str.split(",")
    numbers = ["hourmin", "duration_ms", "follow_user_num", "fans_user_num", "friend_user_num", "register_days"]
    days = _numbered(rows.pop("dt").astype(str))
    return Log(rows.rename(columns={"is_click": LABEL}), days, 3, numbers=numbers, useless=["time_ms"])


def avazu(root: Path) -> Log:
    """In this sample the first two days have ten times the rows of the others, which `retrain` would stop at."""
    rows = pd.read_csv(root / "avazu" / "train.csv.gz", dtype=str).drop(columns="id").astype({LABEL: int})
    rows["hour"] = pd.to_datetime(rows["hour"], format="%y%m%d%H")
    return Log(rows, _numbered(rows["hour"].dt.floor("D")), 4, ["checks.min_rows=0"])


def movielens(root: Path) -> Log:
    """A month stands for a day."""
    rows = pd.read_parquet(root / "movielens-100k" / "ratings.parquet").rename(columns={"liked": LABEL})
    return Log(rows.astype({LABEL: int}), _numbered(rows["time"].dt.strftime("%Y-%m")), 3, numbers=["age", "year"])


def trivago(root: Path) -> Log:
    """Four hours stand for a day."""
    rows = pd.read_parquet(root / "trivago" / "clicks.parquet")
    days, numbers = _numbered(rows["timestamp"] // (4 * 3600)), ["step", "position", "price"]
    return Log(rows, days, 3, ["data.group=impression_id"], numbers, ["impression_id", "session_id", "timestamp"])


LOGS: dict[str, Callable[[Path], Log]] = {log.__name__: log for log in (kuairand, avazu, movielens, trivago)}
