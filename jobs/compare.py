"""Trains several models over seeds on one prepared data set, and tabulates them."""

from contextlib import closing

from jobs.launch import launch, prepare_if_named
from pipeline.settings.compare import CompareSettings


def compare(settings: CompareSettings) -> None:
    from pipeline.stages.compare import Comparison

    with closing(Comparison("compare", settings)) as comparison:
        prepare_if_named(comparison)
        comparison.compare()


if __name__ == "__main__":
    launch("compare", CompareSettings, compare)
