"""Logistic regression, LightGBM and CatBoost. Each is tuned on the day before, and refitted on all earlier days."""

from collections.abc import Callable
from itertools import product

import lightgbm
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from numpy.typing import NDArray
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks.next_day.logs import LABEL, Log

STRENGTHS = (1, 3, 10, 30, 100, 300)
BUCKETS = 32

# From a log, a day and the threads to use, to the probabilities of that day's rows.
type Peer = Callable[[Log, int, int], NDArray]


def _features(log: Log) -> pd.DataFrame:
    """A time gives its hour and weekday."""
    frame = log.rows.drop(columns=[LABEL, *log.useless])
    for name in frame.select_dtypes(["datetime", "datetimetz"]):
        times = frame.pop(name).dt
        frame[f"{name} hour"], frame[f"{name} weekday"] = times.hour, times.day_of_week
    return frame


def _is_list(column: pd.Series) -> bool:
    return isinstance(column.iloc[0], list | np.ndarray)


def logistic_regression(log: Log, day: int, threads: int) -> NDArray:
    """One-hot, with amounts in buckets and each of a list's items on its own."""
    frame, labels = _features(log), log.rows[LABEL]
    for name, column in frame.items():
        if name in log.numbers:
            column = _bucketed(column, log.days < day)
        frame[name] = column.map(lambda items: list(map(str, items))) if _is_list(column) else column.map(str)
    rows = DictVectorizer().fit_transform(frame.to_dict("records"))

    def predicted(strength: float, day: int) -> NDArray:
        earlier = (log.days < day).to_numpy()
        model = LogisticRegression(alpha=strength, max_iter=1000).fit(rows[earlier], labels[earlier])
        return model.predict_proba(rows[(log.days == day).to_numpy()])[:, 1]

    return predicted(
        min(STRENGTHS, key=lambda one: log_loss(labels[log.days == day - 1], predicted(one, day - 1))), day
    )


def _bucketed(numbers: pd.Series, is_known: pd.Series) -> pd.Series:
    edges = numbers[is_known].quantile(np.linspace(0, 1, BUCKETS + 1)).unique()
    return pd.Series(np.searchsorted(edges, numbers), numbers.index).where(numbers.notna())


def for_trees(log: Log) -> tuple[pd.DataFrame, list[str]]:
    """With the names of the categorical columns. A list gives its whole as an id, its last item and its length."""
    frame = _features(log)
    lists = [name for name, column in frame.items() if _is_list(column)]
    for name in lists:
        frame[f"{name} last"], frame[f"{name} length"] = frame[name].str[-1], frame[name].map(len)
        frame[name] = frame[name].map(tuple)
    ids = [name for name in frame if name not in [*log.numbers, *(f"{name} length" for name in lists)]]
    for name in ids:
        frame[name] = frame[name].factorize(use_na_sentinel=False)[0]
    return frame.astype(dict.fromkeys(log.numbers, float)), ids


def light_gbm(log: Log, day: int, threads: int) -> NDArray:
    (frame, ids), labels = for_trees(log), log.rows[LABEL]

    def dataset(chosen: pd.Series) -> lightgbm.Dataset:
        return lightgbm.Dataset(frame[chosen], labels[chosen], categorical_feature=ids)

    trials = []
    for leaves, smoothing in product((7, 31), (10, 100)):
        settings = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.7, "verbose": -1}
        settings |= {"num_leaves": leaves, "cat_smooth": smoothing, "cat_l2": smoothing, "num_threads": threads}
        stopping: list[Callable] = [lightgbm.early_stopping(30, verbose=False)]
        model = lightgbm.train(
            settings, dataset(log.days < day - 1), 2000, [dataset(log.days == day - 1)], callbacks=stopping
        )
        trials.append((model.best_score["valid_0"]["binary_logloss"], model.best_iteration, settings))
    _, trees, settings = min(trials, key=lambda trial: trial[0])
    return np.asarray(lightgbm.train(settings, dataset(log.days < day), trees).predict(frame[log.days == day]))


def cat_boost(log: Log, day: int, threads: int) -> NDArray:
    """At its default depth and crosses. Only the number of trees is tuned, since a fit takes minutes."""
    (frame, ids), labels = for_trees(log), log.rows[LABEL]
    settings = {"learning_rate": 0.1, "cat_features": ids, "thread_count": threads}
    settings |= {"verbose": False, "allow_writing_files": False}
    earlier, last = log.days < day - 1, log.days == day - 1
    tuned = CatBoostClassifier(1000, early_stopping_rounds=30, **settings)
    tuned.fit(frame[earlier], labels[earlier], eval_set=(frame[last], labels[last]))
    model = CatBoostClassifier(tuned.tree_count_, **settings).fit(frame[earlier | last], labels[earlier | last])
    return model.predict_proba(frame[log.days == day])[:, 1]


PEERS: dict[str, Peer] = {"logistic regression": logistic_regression, "LightGBM": light_gbm, "CatBoost": cat_boost}
