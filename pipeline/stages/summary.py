"""The tables that the stages print."""

from typing import Any

from pipeline.stages.run import Run
from pipeline.stages.terminal import Terminal, shown


def show_data(terminal: Terminal, prepared: dict[str, Any]) -> None:
    terminal.table(("column", "kind", "in the training rows"), prepared["schema"])
    for split, counts in prepared["splits"].items():
        terminal.say(f"{split:<5} {counts['rows']:>13,} rows  {counts['clicks'] / counts['rows']:.2%} clicks")
    terminal.say()


def show_combiner(terminal: Terminal, combiner: dict[str, Any]) -> None:
    terms = " ".join(f"{weight:+.3f} * {name}" for name, weight in combiner["weights"].items())
    terminal.say(f"ensemble logit = {terms.removeprefix('+')} {combiner['bias']:+.3f}")


def show_results(terminal: Terminal, run: Run, metrics: dict[str, Any]) -> None:
    columns = {
        "valid AUC": ("valid", "auc"),
        "test AUC": ("test", "auc"),
        "test logloss": ("test", "logloss"),
        "test NE": ("test", "normalized_entropy"),
        "test calibration": ("test", "calibration"),
    }
    rows = [
        [name, *(f"{result[split][key]:.4f}" for split, key in columns.values())] for name, result in metrics.items()
    ]
    terminal.table(("", *columns), rows)
    terminal.say(f"model    {shown(run.model)}")
    terminal.say(f"metrics  {shown(run.metrics)}")
    terminal.say(f"logs     {shown(run.folder / 'logs')}")
