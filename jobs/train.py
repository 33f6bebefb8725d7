"""Trains each tower on the prepared data."""

from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig

from jobs.launch import launch_stage

if TYPE_CHECKING:
    from pipeline.stages.fit import Fit


def train(run: "Fit") -> None:
    # A command that says nothing about data means whatever run.dir has been prepared with.
    names_data = any(override.lstrip("+~").startswith("data") for override in HydraConfig.get().overrides.task)
    if names_data or run.settings.run.dir is None:
        run.prepare()
    run.train()


if __name__ == "__main__":
    launch_stage("train", train)
