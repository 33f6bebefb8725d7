"""Replaying a log's last days as `retrain` would, in a registry of its own, and scoring each next day."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import mean
from typing import Any

from upath import UPath

from pipeline.daily.built_in_log import with_built_in_log
from pipeline.daily.days import day_name, list_days
from pipeline.daily.next_day import logged_days, measure_day
from pipeline.daily.registry import Registry
from pipeline.dataset import synthetic
from pipeline.errors import Rejected, Unavailable, UserError
from pipeline.formats.document import Document
from pipeline.objectives.task import Task
from pipeline.report.summary import figure, with_error
from pipeline.run.folder import Run
from pipeline.run.lock import locked
from pipeline.run.terminal import Terminal, shown
from pipeline.runtime.cluster import Cluster
from pipeline.settings.daily import BacktestSettings, RetrainSettings
from pipeline.settings.fit import ENSEMBLE
from pipeline.stages.retrain import retrain
from pipeline.storage import fingerprint, locate, remove

TABLE, REGISTRY = "backtest.json", ".backtest-registry"


@dataclass(frozen=True)
class Day:
    date: str
    # The live version after the retrain of the day before, if any is; and why that made no new one, if it did not.
    version: str | None
    problem: str | None
    # Those that this version learned, and the AUC that its retrain gave to expect.
    training_rows: int = 0
    reported_auc: float | None = None
    # Those of any objective, for the blend.
    reported: dict[str, Any] = field(default_factory=dict)
    # By tower; or why there are none.
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    unscored: str | None = None


class Backtest(Document):
    FORMAT = "backtest"

    # Of the settings and files.
    fingerprint: str
    days: list[Day] = []


def backtest(settings: BacktestSettings) -> None:
    terminal, asked = (
        Terminal(),
        settings.model_dump(mode="json", exclude={"cluster", "run", "mlflow"}, exclude_defaults=True),
    )
    run = Run(locate(settings.run.dir or f"runs/backtest-{fingerprint(asked)[:10]}"), settings.run.overwrite)
    run.claim()
    with locked(run.folder), closing(Cluster(settings.cluster, run.folder / "logs")) as cluster:
        daily = settings.for_retrain(str(run.folder / REGISTRY))
        if daily.data.is_synthetic:
            terminal.say(synthetic.NOTICE)
            daily = with_built_in_log(daily, run.folder)
        files = [
            (str(path), entry.version) for day in list_days(daily.data, None).values() for path, entry in day.items()
        ]
        table = _begin(run, fingerprint(asked, files))
        run.save_config("backtest", settings)
        if len(table.days) < settings.days:
            cluster.connect()
            days = _last_days(daily, settings.days, cluster)
            for before, day in list(pairwise(days))[len(table.days) :]:
                terminal.say(f"Training up to {day_name(before)}, and scoring {day_name(day)} ...")
                table.days.append(_replay(daily, before, day, cluster))
                table.write(run.folder / TABLE)
        remove(run.folder / REGISTRY)
    _show(terminal, table.days, Task(daily.data.labels), run.folder)


def _begin(run: Run, planned: str) -> Backtest:
    """The days that an earlier run of the same command has finished."""
    path = run.folder / TABLE
    if path.exists() and (table := Backtest.read(path)).fingerprint == planned:
        return table
    if path.exists() and table.days and not run.overwrite:
        raise UserError(
            f"{run.folder} holds a backtest of other files or settings. "
            "Choose another run.dir, or replace it with run.overwrite=true."
        )
    remove(run.folder / REGISTRY)
    (table := Backtest(fingerprint=planned)).write(path)
    return table


def _last_days(settings: RetrainSettings, count: int, cluster: Cluster) -> list[int]:
    """Those to score, after the one that the first model ends with."""
    last = settings.date.isoformat() if settings.date else None
    days = [day for day in logged_days(settings.data, cluster.map) if last is None or day_name(day) <= last]
    if len(days) <= count:
        raise UserError(
            f"days={count} needs {count + 1} days of rows, and data.train={settings.data.train} has {len(days)}"
            f"{f' up to {last}' if last else ''}."
        )
    return days[-count - 1 :]


def _replay(settings: RetrainSettings, before: int, day: int, cluster: Cluster) -> Day:
    registry, problem = Registry(locate(settings.registry)), None
    try:
        retrain(settings.for_day(day_name(before)), writes_report=False)
    except Unavailable:
        raise
    except UserError as error:
        # A mistake in the settings would only be met again on every day.
        if not (registry.pointer().live or isinstance(error, Rejected)):
            raise
        problem = str(error)
    if not (live := registry.pointer().live):
        return Day(day_name(day), None, problem, unscored="No version is live.")
    record = registry.record(live)
    rows = sum(split["rows"] + split.get("unscored", 0) for split in record.splits.values())
    result = Day(day_name(day), live, problem, rows, record.expected.get("auc"), record.expected)
    try:
        metrics = measure_day(registry.version(live) / "model", day, settings.data, cluster.map)
    except Unavailable:
        raise
    except UserError as error:
        return replace(result, unscored=str(error))
    return replace(
        result,
        metrics=metrics,
        unscored=None
        if metrics
        else "It lacks clicks or non-clicks."
        if settings.data.has_one_click
        else "A label does not vary in it.",
    )


def _show(terminal: Terminal, days: list[Day], task: Task, folder: UPath) -> None:
    [(first, title), *_] = (titles := task.shown(None if len(task) == 1 else 2)).items()
    scored, rows = [day for day in days if day.metrics], []
    figures = [[day.reported.get(first, day.reported_auc), *map(day.metrics[ENSEMBLE].get, titles)] for day in scored]
    for day, (reported, _, *others) in zip(scored, figures, strict=True):
        own = day.metrics[ENSEMBLE]
        cells = day.date, f"{own['rows']:,}", str(day.version)[:10], figure(reported), with_error(own, first)
        rows.append([*cells, *map(figure, others)])
    means = [
        "mean",
        "",
        "",
        *(figure(None if None in column else mean(column)) for column in zip(*figures, strict=True)),
    ]
    terminal.table(
        ("day", "rows", "scored by", f"its reported {title}", *titles.values()), [*rows, means] if rows else []
    )
    for day in days:
        if day.problem:
            terminal.say(f"Before {day.date}: {day.problem}")
        if day.unscored:
            terminal.say(f"{day.date} is not scored. {day.unscored}")
    terminal.say(f"table  {shown(folder / TABLE)}")
    terminal.say(f"logs   {shown(folder / 'logs')}")
