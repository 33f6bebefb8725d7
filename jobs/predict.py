"""Scores raw files with an exported model."""

from jobs.launch import launch
from pipeline.settings.fit import PredictSettings


def run(settings: PredictSettings) -> None:
    from pipeline.stages.predict import predict

    predict(settings)


if __name__ == "__main__":
    launch("predict", PredictSettings, run)
