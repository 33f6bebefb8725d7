"""Listing, promoting and rolling back a registry's versions."""

from pipeline.daily.registry import Pointer, Record, Registry
from pipeline.models.labels import Label
from pipeline.objectives.task import Task
from pipeline.report.summary import figure
from pipeline.run.terminal import Terminal
from pipeline.settings.daily import ModelsSettings
from pipeline.settings.fit import ENSEMBLE
from pipeline.storage import locate


def models(settings: ModelsSettings) -> None:
    registry, terminal = Registry.open(locate(settings.registry)), Terminal()
    if settings.version:
        registry.promote(registry.find(settings.version), registry.pointer())
    elif settings.action == "rollback":
        registry.roll_back(registry.pointer())
    pointer = registry.pointer()
    if settings.action == "list":
        records = registry.records()
        # Of the newest version's first label.
        [(first, title), (second, other), *_] = Task(records[-1].labels if records else [Label()]).shown(2).items()
        header = (
            "version",
            "state",
            "gate",
            "started from",
            "days read",
            f"test {title}",
            f"test {other}",
            f"forward {title}",
        )
        terminal.table(header, [_row(record, pointer, registry, first, second) for record in records])
    terminal.say(f"The live version is {pointer.live}." if pointer.live else "No version is live.")


def _row(record: Record, pointer: Pointer, registry: Registry, first: str, second: str) -> list[str]:
    name, days, test = record.name, record.days.read, record.metrics[ENSEMBLE]["test"]
    states = dict(zip(reversed(pointer.stack), ("live", "previous"), strict=False))
    state = states.get(name) or ("was live" if name in pointer.ever_live else "never live")
    return [
        name,
        state if registry.has_model(name) else f"{state}, deleted",
        record.decision.outcome,
        record.base or "scratch",
        f"{len(days)}, from {min(days)}",
        figure(test.get(first)),
        figure(test.get(second)),
        figure((record.forward or {}).get(first)),
    ]
