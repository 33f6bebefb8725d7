"""LightGBM and CatBoost on one label. Each stops by the validation rows, and learns them too where afnplus does."""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from catboost import CatBoost, Pool
from numpy.typing import NDArray

from benchmarks.next_day.logs import LABEL, Log
from benchmarks.next_day.peers import for_trees
from benchmarks.objectives.cases import Case


def _parts(case: Case) -> tuple[list[tuple[pd.DataFrame, pd.Series, Any]], list[str]]:
    """The features, labels and groups of the training rows, the validation rows, both, and the test rows."""
    rows = pd.concat([case.train, case.valid, case.test], ignore_index=True).rename(columns={case.labels[0]: LABEL})
    frame, ids = for_trees(Log(rows, rows[LABEL], 0, numbers=case.numbers, useless=case.useless))
    first, second = len(case.train), len(case.train) + len(case.valid)
    spans = slice(first), slice(first, second), slice(second), slice(second, None)
    return [(frame[span], rows[LABEL][span], rows[case.group][span] if case.group else None) for span in spans], ids


def light_gbm(case: Case, seed: int, threads: int) -> NDArray:
    """The best of 7 and 31 leaves."""
    (train, valid, both, test), ids = _parts(case)
    objective, metric = {"binary": ("binary", "auc"), "regression": ("l2", "l2"), "ranking": ("lambdarank", "ndcg")}[
        case.objective
    ]

    def dataset(frame: pd.DataFrame, labels: pd.Series, groups: Any) -> lightgbm.Dataset:
        sizes = None if groups is None else groups.groupby(groups, sort=False).size()
        return lightgbm.Dataset(frame, labels, group=sizes, categorical_feature=ids)

    trials = []
    for leaves in (7, 31):
        settings: dict[str, Any] = {
            "objective": objective,
            "metric": metric,
            "eval_at": [10],
            "num_leaves": leaves,
            "seed": seed,
        }
        settings |= {
            "learning_rate": 0.05,
            "feature_fraction": 0.7,
            "cat_smooth": 100,
            "num_threads": threads,
            "verbose": -1,
        }
        stopping: list[Callable] = [lightgbm.early_stopping(50, verbose=False)]
        model = lightgbm.train(settings, dataset(*train), 2000, [dataset(*valid)], callbacks=stopping)
        [score] = model.best_score["valid_0"].values()
        trials.append((-score if metric == "l2" else score, model, settings))
    _, model, settings = max(trials, key=lambda trial: trial[0])
    model = model if case.has_own_valid else lightgbm.train(settings, dataset(*both), model.best_iteration)
    return np.asarray(model.predict(test[0]))


def cat_boost(case: Case, seed: int, threads: int) -> NDArray:
    parts, ids = _parts(case)
    train, valid, both, test = (Pool(frame, labels, ids, group_id=groups) for frame, labels, groups in parts)
    loss = {"binary": "Logloss", "regression": "RMSE", "ranking": "YetiRank"}[case.objective]
    settings = {"loss_function": loss, "learning_rate": 0.1, "random_seed": seed, "thread_count": threads}
    settings |= {"verbose": False, "allow_writing_files": False} | (
        {"eval_metric": "NDCG:top=10;type=Exp"} if case.group else {}
    )
    model = CatBoost(settings | {"iterations": 1000}).fit(train, eval_set=valid, early_stopping_rounds=30)
    model = model if case.has_own_valid else CatBoost(settings | {"iterations": model.tree_count_}).fit(both)
    return model.predict(test)


PEERS = {"LightGBM": light_gbm, "CatBoost": cat_boost}
