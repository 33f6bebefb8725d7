"""What a vector gains on items that training never saw, on a made-up log whose true click rates are known."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

import pipeline
from benchmarks.common import describe_machine
from pipeline.evaluation.metrics import sigmoid

TRAITS, USERS, ITEMS, TEST_ROWS = 8, 100, 4000, 20_000


def item_log(rows: int, length: int, seed: int) -> tuple[pa.Table, pa.Table, NDArray]:
    """Training rows; test rows, all of new items; and the part of their logits that users and traits explain.

    An item's vector is a noisy linear image of its traits. Each user likes some, and each item has a luck of its own.
    """
    random = np.random.default_rng(seed)
    traits, tastes = random.standard_normal((2 * ITEMS, TRAITS)), random.normal(0.2, 0.35, (USERS, TRAITS))
    vectors = traits @ random.standard_normal((TRAITS, length)) + random.normal(0, 2, (2 * ITEMS, length))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    user, item = random.integers(0, USERS, rows + TEST_ROWS), random.integers(0, ITEMS, rows + TEST_ROWS)
    item[rows:] += ITEMS
    logits = (traits[item] * tastes[user]).sum(axis=1) + random.normal(-1, 0.5, USERS)[user]
    clicks = random.random(len(item)) < sigmoid(logits + random.normal(0, 0.3, 2 * ITEMS)[item])
    text = pa.FixedSizeListArray.from_arrays(vectors[item].ravel(), length)
    log = pa.table({"user": np.char.add("u", user.astype(str)), "item_id": item, "text": text, "click": clicks})
    return log[:rows], log[rows:], logits[rows:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 384])
    parser.add_argument("--seed", type=int, default=0, help="defaults were chosen on 100 and up")
    arguments, lines = parser.parse_args(), [describe_machine()]
    for length in arguments.lengths:
        train, test, logits = item_log(arguments.rows, length, arguments.seed)
        lines.append(f"{length} numbers: the best AUC is {roc_auc_score(test['click'], logits):.4f}")
        for case, rows in {"without the vector": train.drop_columns("text"), "with it": train}.items():
            with TemporaryDirectory() as folder:
                model = pipeline.fit(rows, "click", [f"run.dir={Path(folder)}"]).model
                towers = model.tower_logits(test) | {"AFN+": model.logits(test)}
            aucs = (f"{name} {roc_auc_score(test['click'], scores):.4f}" for name, scores in towers.items())
            lines.append(f"  {case:<18}  {'  '.join(aucs)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
