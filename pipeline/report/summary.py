"""The tables that the stages print."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.daily.gate import Comparison
from pipeline.dataset.manifest import Prepared
from pipeline.dataset.split_counts import SplitSummary
from pipeline.dataset.splits import HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import Results
from pipeline.features.past_rates import PastRate
from pipeline.objectives.base import Objective
from pipeline.objectives.task import Task
from pipeline.run.folder import Run
from pipeline.run.terminal import Terminal, shown
from pipeline.serving.manifest import ModelManifest
from pipeline.settings.fit import ENSEMBLE


def show_data(terminal: Terminal, prepared: Prepared) -> None:
    terminal.table(("column", "kind", "in the training rows"), prepared.columns)
    if rated := dict.fromkeys(field.column for field in prepared.coverage if field.kind == PastRate.kind):
        noun = "click rates" if prepared.task.outputs == ["probability"] else "means"
        terminal.say(f"Past {noun} of {', '.join(map(repr, rated))}.")
    if prepared.split_by:
        terminal.say(f"Split by {prepared.split_by}.")
    for split, counts in prepared.splits.items():
        line = f"{split:<5} {counts['rows']:>13,} rows  {describe_labels(counts, prepared.task)}"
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
        terminal.say(describe_forward(prepared.forward, prepared.task))
    terminal.say()


def describe_labels(counts: SplitSummary, task: Task) -> str:
    means, parts = counts.get("means", [counts["clicks"] / counts["rows"]]), []
    for label, mean in zip(task.labels, means, strict=True):
        noun = label.column if len(task) > 1 else "clicks"
        parts.append(f"{mean:.2%} {noun}" if label.objective == "binary" else f"mean {label.column} {mean:,.6g}")
    return (f"{counts['trials']:,} impressions  " if "trials" in counts else "") + "  ".join(parts)


def describe_forward(result: Mapping[str, Any], task: Task) -> str:
    titles = task.shown(None if len(task) == 1 else 1).items()
    figures = ", ".join(f"{title} {with_error(result, key)}" for key, title in titles if result.get(key) is not None)
    return f"On the whole new day, before training on it, the live model scores {figures}."


def figure(value: float | None) -> str:
    """An amount may be of any size."""
    if value is None:
        return ""
    return (
        f"{value:,.1f}" if abs(value) >= 1000 else f"{value:.4f}" if abs(value) >= 5e-5 or not value else f"{value:.1e}"
    )


def with_error(result: Mapping[str, Any], key: str) -> str:
    error = result.get(f"{key}_error")
    return figure(result.get(key)) + ("" if error is None else f" +- {figure(error)}")


def show_combiner(terminal: Terminal, combiner: Combiner, task: Task) -> None:
    for place, (prefix, objective) in enumerate(task):
        weights, bias = combiner.of_label(place)
        terms = " ".join(f"{weight:+.3f} * {name}" for name, weight in weights.items())
        noun = "logit" if objective.output == "probability" else objective.output
        terminal.say(f"ensemble {prefix}{noun} = {terms.removeprefix('+')} {bias:+.3f}")


def result_columns(metrics: Results, prefix: str, objective: Objective) -> dict[str, tuple[str, str]]:
    """The split and key under each title."""
    [(first, title), *_] = (titles := objective.shown | {"group_auc": "group AUC"}).items()
    known = {key: title for key, title in titles.items() if metrics[ENSEMBLE]["test"].get(prefix + key) is not None}
    return {f"valid {title}": ("valid", prefix + first)} | {
        f"test {one}": ("test", prefix + key) for key, one in known.items()
    }


def show_metrics(terminal: Terminal, manifest: ModelManifest) -> None:
    for prefix, objective in manifest.task:
        columns = result_columns(manifest.metrics, prefix, objective)
        rows = [
            [name, *(with_error(result[split], key) for split, key in columns.values())]
            for name, result in manifest.metrics.items()
        ]
        terminal.table((prefix[:-1], *columns), rows)
    for note in notes(manifest):
        terminal.say(note)


def notes(manifest: ModelManifest) -> Iterator[str]:
    """What the figures do not say by themselves."""
    blend, task = manifest.metrics[ENSEMBLE], manifest.task
    valid, test = (blend[split].get("of_exported_model", True) for split in HELD_OUT)
    if not valid:
        which = "The test figures are the exported model's. The others" if test else "These figures"
        yield f"{which} are from before the towers learned the rows that were held out of the training files."
    for (prefix, one), has_skill in zip(task, task.beats_a_constant(blend["test"]), strict=True):
        if not has_skill:
            title = task.shown().get(prefix + one.skill, prefix + one.skill)
            reason = f"its test {title} is not two standard errors above {one.chance}"
            yield f"WARNING: the model is no better than a constant: {reason}."


def show_results(terminal: Terminal, run: Run, manifest: ModelManifest) -> None:
    show_metrics(terminal, manifest)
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
