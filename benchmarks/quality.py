"""Runs `afnplus fit` with the given overrides over several seeds, and prints test metrics and seconds."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import describe_machine, run_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    print(describe_machine())
    runs = []
    for seed in range(arguments.seeds):
        with TemporaryDirectory() as folder:
            seconds = run_job("fit", *arguments.overrides, f"seed={seed}", f"run.dir={folder}")
            metrics = json.loads(Path(folder, "metrics.json").read_text())
        runs.append([(result["test"]["auc"], result["test"]["logloss"]) for result in metrics.values()])
        print(f"seed {seed}  {describe(list(metrics), runs[-1])}  {seconds:.0f} s", flush=True)
    print(f"mean    {describe(list(metrics), np.mean(runs, axis=0).tolist())}")


def describe(names: list[str], scores: list[tuple[float, float]]) -> str:
    return "  ".join(f"{name} {auc:.5f} / {loss:.4f}" for name, (auc, loss) in zip(names, scores, strict=True))


if __name__ == "__main__":
    main()
