"""Each case's rows. The validation rows are afnplus's to draw, unless the data set has its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.next_day.logs import KUAIRAND_OUTCOMES, LABEL, trivago
from benchmarks.next_day.logs import kuairand as kuairand_log


@dataclass(frozen=True)
class Case:
    train: pd.DataFrame
    valid: pd.DataFrame
    test: pd.DataFrame
    labels: list[str]
    objective: str
    # What only the peers are told: which columns are amounts, and which are of no use.
    numbers: Sequence[str]
    useless: Sequence[str] = ()
    group: str | None = None
    has_own_valid: bool = False
    # What is known of the test rows' true means.
    means: np.ndarray | None = None

    def alone(self, label: str) -> Case:
        """Without the other labels."""
        others = [name for name in self.labels if name != label]
        train, valid, test = (rows.drop(columns=others) for rows in (self.train, self.valid, self.test))
        return replace(self, train=train, valid=valid, test=test, labels=[label])


def _kuairand(root: Path, labels: list[str], objective: str) -> Case:
    """The last day, after all the others."""
    log, outcomes = (
        kuairand_log(root),
        pd.read_parquet(root / "kuairand-pure" / "days", columns=["is_click", *KUAIRAND_OUTCOMES]),
    )
    rows = log.rows.drop(columns=LABEL).join(outcomes[labels])
    rows["dt"], last = pd.Timestamp("2022-04-25") + pd.to_timedelta(log.days, "D"), log.days.max()
    parts = (rows[chosen] for chosen in (log.days < last - 1, log.days == last - 1, log.days == last))
    return Case(next(parts), next(parts), next(parts), labels, objective, log.numbers, [*log.useless, "dt"])


def play_time(root: Path) -> Case:
    return _kuairand(root, ["play_time_ms"], "regression")


def clicks(root: Path) -> Case:
    return _kuairand(root, ["is_click"], "binary")


def kuairand(root: Path) -> Case:
    return _kuairand(root, ["is_click", "long_view", "is_like"], "binary")


def revenue(root: Path, seed: int = 0, rows: int = 200_000) -> Case:
    """A few rows in a hundred have a purchase, whose amount is log-normal. There are as many test rows as others."""
    random, count = np.random.default_rng(seed), 2 * rows
    frame, logits, logs = pd.DataFrame({"price": random.standard_normal(count)}), np.full(count, -3.6), np.zeros(count)
    for name, size in {"user": 5000, "item": 500, "site": 30, "device": 4}.items():
        ids = ((size + 1) ** random.random(count)).astype(int) - 1
        frame[name] = np.char.add(name, ids.astype(str))
        logits, logs = logits + random.normal(0, 0.6, size)[ids], logs + random.normal(0, 0.25, size)[ids]
    chances, sizes = 1 / (1 + np.exp(0.3 * frame["price"] - logits)), 20 * np.exp(logs + 0.5 * frame["price"])
    frame["revenue"] = (random.random(count) < chances) * sizes * random.lognormal(-0.32, 0.8, count)
    cut, means = rows * 9 // 10, (chances * sizes).to_numpy()[rows:]
    return Case(frame[:cut], frame[cut:rows], frame[rows:], ["revenue"], "regression", ["price"], means=means)


def click_outs(root: Path) -> Case:
    """Trivago's last fifth, after the others."""
    log = trivago(root)
    first, second = log.rows["timestamp"].quantile([0.7, 0.8])
    rows, time = log.rows, log.rows["timestamp"]
    parts = rows[time < first], rows[(time >= first) & (time < second)], rows[time >= second]
    return Case(*parts, [LABEL], "ranking", log.numbers, log.useless, "impression_id")


def _splits(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    train, valid, test = (pd.read_parquet(folder / f"{split}.parquet") for split in ("train", "valid", "test"))
    return train, valid, test


def mq2008(root: Path) -> Case:
    numbers = [f"f{number}" for number in range(1, 47)]
    return Case(*_splits(root / "mq2008"), ["relevance"], "ranking", numbers, ["qid"], "qid", has_own_valid=True)


def census(root: Path) -> Case:
    numbers = ["age", "wage_per_hour", "capital_gains", "capital_losses", "stock_dividends", "num_emp", "weeks_worked"]
    labels = ["income_50k", "never_married"]
    return Case(*_splits(root / "census-income"), labels, "binary", [*numbers, "instance_weight"], has_own_valid=True)


CASES: dict[str, Callable[[Path], Case]] = {
    case.__name__: case for case in (play_time, revenue, click_outs, mq2008, census, kuairand, clicks)
}
