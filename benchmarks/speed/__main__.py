"""Times every interface and its peer in turns, and prints a table of medians. A ratio above 1 is in our favour."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import describe_machine
from benchmarks.speed import feeding, scoring, stages, training, whole_jobs
from benchmarks.speed.contest import HEADER


def main() -> None:
    groups: list[Any] = [
        training.afn,
        training.shapes,
        training.towers,
        feeding.feeding,
        scoring.predict,
        scoring.latency,
    ]
    groups += [stages.prepare, stages.stages, whole_jobs.startup, whole_jobs.trees, whole_jobs.report]
    named = {group.__name__: group for group in groups}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(named), default=list(named))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="the folder of public data sets, with frappe/ and kuairand-pure/")
    arguments = parser.parse_args()
    named |= {name: partial(named[name], data=arguments.data) for name in ("latency", "trees")}
    print(describe_machine(), training.describe_products(), sep="\n")
    with TemporaryDirectory() as folder:
        for name in arguments.only:
            print(f"\n{name}\n\n{HEADER}")
            for contest in named[name](Path(folder)):
                print(*contest.run(arguments.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
