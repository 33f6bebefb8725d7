"""The tables that the stages print."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.daily.gate import Comparison
from pipeline.dataset.manifest import Prepared
from pipeline.dataset.splits import HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import Results, beats_a_constant
from pipeline.features.past_rates import PastRate
from pipeline.run.folder import Run
from pipeline.run.terminal import Terminal, shown
from pipeline.settings.fit import ENSEMBLE


def show_data(terminal: Terminal, prepared: Prepared) -> None:
    terminal.table(("column", "kind", "in the training rows"), prepared.columns)
    if rated := [field.column for field in prepared.coverage if field.kind == PastRate.kind]:
        terminal.say(f"Past click rates of {', '.join(map(repr, rated))}.")
    if prepared.split_by:
        terminal.say(f"Split by {prepared.split_by}.")
    for split, counts in prepared.splits.items():
        line = f"{split:<5} {counts['rows']:>13,} rows  {counts['clicks'] / counts['rows']:.2%} clicks"
        if "period" in counts:
            line += f"  from {' to '.join(counts['period'])}"
        if counts.get("dropped"):
            line += f"  after data.negative_rate left out {counts['dropped']:,} non-clicks"
        terminal.say(line)
        if "unscored" in counts:
            terminal.say(f"{counts['unscored']:,} late rows of groups that began earlier are learned, but not scored.")
    for day, bad in prepared.days.bad.items() if prepared.days else ():
        terminal.say(f"WARNING: {day} is left out: {bad.reason.rstrip('.')}.")
    if prepared.forward:
        terminal.say(
            "On the whole new day, before training on it, the live model scores "
            f"AUC {_with_error(prepared.forward, 'auc')}, "
            f"logloss {prepared.forward['logloss']:.4f} and calibration {prepared.forward['calibration']:.3f}."
        )
    terminal.say()


def _with_error(result: Mapping[str, Any], key: str) -> str:
    return f"{result[key]:.4f}" + (f" +- {result[f'{key}_error']:.4f}" if f"{key}_error" in result else "")


def show_combiner(terminal: Terminal, combiner: Combiner) -> None:
    terms = " ".join(f"{weight:+.3f} * {name}" for name, weight in combiner.weights.items())
    terminal.say(f"ensemble logit = {terms.removeprefix('+')} {combiner.bias:+.3f}")


def show_metrics(terminal: Terminal, metrics: Results) -> None:
    columns = {
        "valid AUC": ("valid", "auc"),
        "test AUC": ("test", "auc"),
        "test logloss": ("test", "logloss"),
        "test NE": ("test", "normalized_entropy"),
        "test calibration": ("test", "calibration"),
    }
    if metrics[ENSEMBLE]["test"].get("group_auc") is not None:
        columns["test group AUC"] = "test", "group_auc"
    rows = [
        [name, *(_with_error(result[split], key) for split, key in columns.values())]
        for name, result in metrics.items()
    ]
    terminal.table(("", *columns), rows)
    for note in notes(metrics):
        terminal.say(note)


def notes(metrics: Results) -> Iterator[str]:
    """What the figures do not say by themselves."""
    valid, test = (metrics[ENSEMBLE][split].get("of_exported_model", True) for split in HELD_OUT)
    if not valid:
        which = "The test figures are the exported model's. The others" if test else "These figures"
        yield f"{which} are from before the towers learned the rows that were held out of the training files."
    if not beats_a_constant(metrics[ENSEMBLE]["test"]):
        yield "WARNING: the model is no better than a constant: its test AUC is not two standard errors above 0.5."


def show_results(terminal: Terminal, run: Run, metrics: Results) -> None:
    show_metrics(terminal, metrics)
    terminal.say(f"model    {shown(run.model)}")
    terminal.say(f"metrics  {shown(run.metrics)}")
    if run.report.exists():
        terminal.say(f"report   {shown(run.report)}")
    terminal.say(f"logs     {shown(run.folder / 'logs')}")


def show_gate(terminal: Terminal, comparisons: list[Comparison]) -> None:
    rows = [
        [one.metric, *(f"{value:.4f}" for value in (one.candidate, one.live, one.worse_by, one.allowed))]
        for one in comparisons
    ]
    terminal.table(("on the test rows", "candidate", "live", "worse by", "allowed"), rows)
