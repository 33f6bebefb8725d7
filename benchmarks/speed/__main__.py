"""Times every interface and its peer in turns, and prints a table of medians. A ratio above 1 is in our favour."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import describe_machine
from benchmarks.speed import feeding, scoring, stages, training
from benchmarks.speed.contest import HEADER


def main() -> None:
    groups = [training.afn, training.shapes, training.towers, feeding.feeding, scoring.predict, scoring.latency]
    named: dict[str, Any] = {
        group.__name__: group for group in (*groups, stages.prepare, stages.stages, stages.startup)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(named), default=list(named))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frappe", type=Path, help="a folder with Frappe's train.csv, valid.csv and test.csv")
    arguments = parser.parse_args()
    named["latency"] = partial(scoring.latency, frappe=arguments.frappe)
    print(describe_machine())
    with TemporaryDirectory() as folder:
        for name in arguments.only:
            print(f"\n{name}\n\n{HEADER}")
            for contest in named[name](Path(folder)):
                print(*contest.run(arguments.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
