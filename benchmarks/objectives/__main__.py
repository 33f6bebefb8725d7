"""Each case's test figures, as means over seeds, by scikit-learn's metrics. afnplus has its default settings."""

import argparse
import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import ndcg_score, roc_auc_score, root_mean_squared_error

import pipeline
from benchmarks.common import describe_machine
from benchmarks.objectives.cases import CASES, Case
from benchmarks.objectives.peers import PEERS

SIDES = "afnplus", "variants", *PEERS


def ours(case: Case, seed: int, overrides: Sequence[str] = ()) -> list[NDArray]:
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        given = [f"run.dir={folder}/run", f"objective={case.objective}", f"seed={seed}", *overrides]
        given += [f"data.group={case.group}"] * bool(case.group) + ["data.date=dt"] * ("dt" in case.train)
        for split in ("valid", "test") if case.has_own_valid else ():
            getattr(case, split).to_parquet(f"{folder}/{split}.parquet")
            given.append(f"data.{split}={folder}/{split}.parquet")
        rows = case.train if case.has_own_valid else pd.concat([case.train, case.valid])
        return list(pipeline.fit(rows, case.labels, given).model.outputs(case.test).values())


def figures(case: Case, label: str, scores: NDArray) -> dict[str, float]:
    labels = case.test[label]
    if case.group:
        groups = pd.DataFrame({"gain": 2**labels - 1, "score": scores}).groupby(case.test[case.group])
        ndcgs = [
            ndcg_score([own["gain"]], [own["score"]], k=10) if len(own) > 1 else 1
            for _, own in groups
            if own["gain"].any()
        ]
        return {"NDCG@10": float(np.mean(ndcgs))}
    if case.objective == "binary":
        return {f"{label} AUC": roc_auc_score(labels, scores)}
    total = labels.sum() if case.means is None else case.means.sum()
    return {"RMSE": root_mean_squared_error(labels, scores), "total": scores.sum() / total}


def models(
    case: Case, sides: Sequence[str], threads: int, overrides: Sequence[str]
) -> Iterator[tuple[str, Case, Callable]]:
    """Each gives its labels' scores from a case and a seed."""
    own = partial(ours, overrides=overrides)
    if "afnplus" in sides:
        yield "afnplus", case, own
    if "variants" in sides:
        if case.means is not None:
            yield "the true means", case, lambda case, _: [case.means]
        if case.group and case.train[case.labels[0]].max() == 1:
            yield "afnplus, binary", replace(case, objective="binary"), own
        yield from (("afnplus, alone", case.alone(label), own) for label in case.labels if len(case.labels) > 1)
    for name in (name for name in PEERS if name in sides):
        for label in case.labels:
            yield name, case.alone(label), lambda case, seed, name=name: [PEERS[name](case, seed, threads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds kuairand-pure/, trivago/, mq2008/ and census-income/")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES)[:-1])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=2, help="of the peers")
    parser.add_argument("--overrides", nargs="+", default=[], help="of afnplus")
    arguments = parser.parse_args()
    print(describe_machine())
    for title in arguments.cases:
        for name, case, model in models(
            CASES[title](arguments.root), arguments.sides, arguments.threads, arguments.overrides
        ):
            results = []
            for seed in arguments.seeds:
                started, scores = time.perf_counter(), model(case, seed)
                found = {"seconds": time.perf_counter() - started}
                for label, own in zip(case.labels, scores, strict=True):
                    found |= figures(case, label, own)
                results.append(found)
            cells = (f"{key} {own.mean():.4f} {own.round(4).tolist()}" for key, own in pd.DataFrame(results).items())
            print(f"{title:<11}{name:<17}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
