"""Replays the last days of a log as `retrain` would, and scores each next day."""

from jobs.launch import launch
from pipeline.settings.daily import BacktestSettings


def run(settings: BacktestSettings) -> None:
    from pipeline.stages.backtest import backtest

    backtest(settings)


if __name__ == "__main__":
    launch("backtest", BacktestSettings, run)
