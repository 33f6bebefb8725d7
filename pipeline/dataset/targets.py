"""What a row is, apart from its features: its labels, weight, group and time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import CellError, UserError
from pipeline.evaluation.truth import Truth
from pipeline.objectives.task import Task
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span, path_of_row
from pipeline.readers.values import MISSING_KEY
from pipeline.settings.data import MAX_GROUP_ROWS, DataSettings

RATES, COUNTS = "rates", "counts of clicks"
# What one binary label may not hold both of.
CONFLICTS = ("-1", "0"), ("-1", RATES), (RATES, COUNTS)


@dataclass(frozen=True)
class Targets:
    # Its weights are as written, and it has groups only to rank by.
    truth: Truth
    seconds: NDArray[np.int64] | None
    # For a binary label's column and each way to write it: a row that does.
    forms: dict[tuple[str, str], int]

    def __len__(self) -> int:
        return len(self.truth.labels)

    @classmethod
    def read(cls, columns: Mapping[str, Cells], data: DataSettings) -> Targets:
        for role, name in data.targets.items():
            if columns[name].lengths is not None:
                raise CellError(f"Column {name!r} holds lists, and data.{role} needs one value in each row.")
        weights, trials = (
            columns[name].weights(noun)[columns[name].positions] if name else None
            for name, noun in ((data.weight, "weights"), (data.trials, "trials"))
        )
        labels, forms, seconds = [], dict[tuple[str, str], int](), None
        for objective in Task(data.labels).objectives:
            cells = columns[objective.label.column]
            own = objective.read(cells, trials is not None)[cells.positions]
            if len(data.labels) == 1:
                own = _without_nulls(cells, own, trials)
            if objective.label.objective == "binary":
                own, found = _as_rates(cells.name, own, trials)
                forms |= {(cells.name, form): int(flags.argmax()) for form, flags in found.items() if flags.any()}
            labels.append(own)
        if data.date:
            date = columns[data.date]
            date.refuse(date.is_no_time(), "holds {}; every row needs a time in data.date.")
            seconds = date.seconds()[date.positions]
        truth = Truth(
            np.column_stack(labels) if len(labels) > 1 else labels[0],
            np.ones(len(labels[0])) if weights is None else weights,
            trials,
            _groups(columns[data.group]) if data.ranks and data.group else None,
        )
        return cls(truth, seconds, forms)


def _without_nulls(cells: Cells, labels: NDArray, trials: NDArray | None) -> NDArray:
    """No impressions have no rate."""
    labels = labels if trials is None else np.where(np.isnan(labels) & (trials == 0), 0, labels)
    if np.isnan(labels).any():
        row = int(np.isnan(labels).argmax())
        raise CellError(
            f"Column {cells.name!r} holds an empty cell; labels may be null only if there are several.", row
        )
    return labels


def _as_rates(name: str, labels: NDArray, trials: NDArray | None) -> tuple[NDArray, dict[str, NDArray]]:
    """And the rows of each form."""
    is_fraction = (labels > 0) & (labels < 1)
    if trials is None:
        return labels.clip(min=0), {"-1": labels == -1, "0": labels == 0, RATES: is_fraction}
    if is_fraction.any() and not (labels > 1).any():
        return labels, {RATES: is_fraction}
    if (labels > trials).any():
        row = int((labels > trials).argmax())
        raise CellError(f"Column {name!r} holds {labels[row]:g} clicks in a row of {trials[row]:g} trials.", row)
    return labels / np.where(trials > 0, trials, 1), {COUNTS: (labels > 0) & (trials != 1)}


def _groups(cells: Cells) -> NDArray[np.int64]:
    cells.refuse(cells.keys() == MISSING_KEY, "holds {}; objective=ranking needs a group in every row.")
    sizes = np.bincount(cells.positions, minlength=len(cells.distinct))
    cells.refuse(
        sizes > MAX_GROUP_ROWS, f"holds {{}} in {sizes.max():,} rows, and a group to rank has up to {MAX_GROUP_ROWS:,}."
    )
    return cells.row_keys()


@dataclass
class TargetSummary:
    """What must hold for the labels of all files together."""

    # A file that holds each form of each column.
    files: dict[tuple[str, str], str] = field(default_factory=dict)

    def observe(self, targets: Targets, spans: Sequence[Span]) -> None:
        self.files = {key: path_of_row(spans, row) for key, row in targets.forms.items()} | self.files

    def merge(self, other: TargetSummary, data: DataSettings) -> None:
        self.files = files = other.files | self.files
        for name in data.label_columns:
            for first, second in (pair for pair in CONFLICTS if {(name, form) for form in pair} <= files.keys()):
                raise UserError(
                    f"Column {name!r} holds both {first} and {second}, in {files[name, first]} and "
                    f"{files[name, second]}; labels must be of one form. For amounts, give objective=regression."
                )
            if data.negative_rate < 1 and (name, RATES) in files:
                raise UserError(
                    f"Column {name!r} of {files[name, RATES]} holds rates, which data.negative_rate cannot thin."
                )
