"""AFN+ against logistic regression where one row in a thousand is a click, on logs for which the latter is right."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder

from benchmarks.common import describe_machine, run_job
from pipeline.evaluation.metrics import sigmoid

CLICK_RATE, TEST_ROWS = 0.001, 1_000_000
IDS = {"user": 20_000, "ad": 2000, "site": 200, "topic": 30, "region": 10, "slot": 6, "device": 4}
NUMBERS = ("price", "recency")
STRENGTHS = (1, 3, 10, 30, 100)


def rare_log(rows: int, seed: int) -> pd.DataFrame:
    """Each id and number adds its own effect to the logit. Ids follow Zipf's law."""
    random, columns, logits = np.random.default_rng(seed), {}, np.zeros(rows)
    for name, size in IDS.items():
        effects, ids = random.normal(0, 0.4, size), ((size + 1) ** random.random(rows)).astype(int) - 1
        columns[name], logits = np.char.add(name, ids.astype(str)), logits + effects[ids]
    for name in NUMBERS:
        columns[name] = random.standard_normal(rows)
        logits += 0.3 * columns[name]
    logits += np.log(CLICK_RATE / np.exp(logits).mean())
    return pd.DataFrame({"click": (random.random(rows) < sigmoid(logits)).astype(int), **columns})


def ours(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
    with TemporaryDirectory() as folder:
        train.to_parquet(f"{folder}/train.parquet")
        test.to_parquet(f"{folder}/test.parquet")
        files = (f"data.{split}={folder}/{split}.parquet" for split in ("train", "test"))
        run_job("fit", *files, "data.label=click", f"run.dir={folder}/run")
        result = json.loads(Path(folder, "run", "metrics.json").read_text())["ensemble"]["test"]
    return result["auc"], result["calibration"]


def logistic_regression(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
    """At the strength that does best in three-fold cross-validation."""
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), list(IDS)), ("passthrough", list(NUMBERS))
    )
    search = GridSearchCV(
        LogisticRegression(tol=1e-7, max_iter=1000), {"alpha": STRENGTHS}, scoring="neg_log_loss", cv=3
    )
    predicted = search.fit(encoder.fit_transform(train), train["click"]).predict_proba(encoder.transform(test))[:, 1]
    return roc_auc_score(test["click"], predicted), predicted.sum() / test["click"].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[60_000, 250_000, 1_000_000])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="defaults were chosen on 100 and up")
    arguments = parser.parse_args()
    print(describe_machine())
    for rows in arguments.rows:
        results = []
        for seed in arguments.seeds:
            log = rare_log(rows + TEST_ROWS, seed)
            results.append([side(log[:rows], log[rows:]) for side in (ours, logistic_regression)])
        for name, (aucs, calibrations) in zip(
            ("AFN+", "logistic regression"), np.transpose(results, (1, 2, 0)), strict=True
        ):
            print(
                f"{rows:>9,} rows  {name:<19}  AUC {aucs.mean():.4f} {aucs.round(4)}  "
                f"calibration {calibrations.min():.2f} to {calibrations.max():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
