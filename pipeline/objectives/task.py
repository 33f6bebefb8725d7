"""All of a model's labels. With several, a metric's key is LABEL/METRIC, and an output's name OUTPUT_LABEL."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.truth import Gap, PairedBlocks, Truth, of_label
from pipeline.models.labels import Label
from pipeline.objectives.base import Objective
from pipeline.objectives.binary import Binary
from pipeline.objectives.ranking import Ranking
from pipeline.objectives.regression import Regression

OBJECTIVES: dict[str, type[Objective]] = {"binary": Binary, "regression": Regression, "ranking": Ranking}
SKILL_ERRORS = 2


class Task:
    def __init__(self, labels: Sequence[Label]) -> None:
        self.labels, self.objectives = labels, [OBJECTIVES[label.objective](label) for label in labels]
        self.prefixes = [f"{label.column}/" for label in labels] if len(labels) > 1 else [""]

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[str, Objective]]:
        return zip(self.prefixes, self.objectives, strict=True)

    @property
    def ranks(self) -> bool:
        return any(isinstance(one, Ranking) for one in self.objectives)

    @property
    def outputs(self) -> list[str]:
        return [one.output + (f"_{one.label.column}" if prefix else "") for prefix, one in self]

    @property
    def goal_title(self) -> str:
        """Of what training stops by."""
        titles = dict.fromkeys(one.shown[one.goal] for one in self.objectives)
        return ("mean " if len(self) > 1 else "") + " and ".join(titles)

    def predictions(self, scores: NDArray) -> dict[str, NDArray[np.float64]]:
        named = enumerate(zip(self.outputs, self.objectives, strict=True))
        return {name: one.predictions(of_label(scores, place)) for place, (name, one) in named}

    def scores(self, outputs: NDArray, offset: Any) -> NDArray:
        """From a tower's. An amount may need more digits than float32 has."""
        if any(isinstance(one, Regression) for one in self.objectives):
            return outputs * np.squeeze([label.scale for label in self.labels]).astype(np.float64) + offset
        return outputs + np.asarray(offset, np.float32)

    def shown(self, count: int | None = None, place: int | None = None) -> dict[str, str]:
        """The first metrics of each label, or of one, with their titles."""
        return {
            prefix + key: f"{prefix and prefix[:-1] + ' '}{title}"
            for prefix, one in self
            if place is None or prefix == self.prefixes[place]
            for key, title in list(one.shown.items())[:count]
        }

    def skills(self, result: Mapping[str, Any]) -> list[tuple[float, float]]:
        """Each label's, above a constant's, with its standard error. Release 0.2 recorded no errors."""
        found = (
            (one, result.get(prefix + one.skill), result.get(f"{prefix}{one.skill}_error")) for prefix, one in self
        )
        return [(0 if value is None else value - one.chance, error or 0) for one, value, error in found]

    def beats_a_constant(self, result: Mapping[str, Any]) -> list[bool]:
        return [skill > SKILL_ERRORS * error for skill, error in self.skills(result)]

    def gaps(self, blocks: PairedBlocks, place: int) -> list[Gap]:
        return self.objectives[place].gaps(partial(_paired, blocks, place))


def _paired(blocks: PairedBlocks, place: int) -> Iterator[tuple[NDArray, NDArray, Truth]]:
    for first, second, truth in blocks():
        known, own = truth.of_label(place)
        yield of_label(first, place)[known], of_label(second, place)[known], own


class TaskMetrics:
    def __init__(self, task: Task) -> None:
        self._prefixes, self.parts = task.prefixes, [one.metrics() for one in task.objectives]
        self.rows = 0

    def add(self, scores: NDArray, truth: Truth) -> TaskMetrics:
        self.rows += len(scores)
        for place, metrics in enumerate(self.parts):
            known, own = truth.of_label(place)
            metrics.add(of_label(scores, place)[known], own)
        return self

    def merge(self, other: TaskMetrics) -> None:
        self.rows += other.rows
        for metrics, others in zip(self.parts, other.parts, strict=True):
            metrics.merge(others)

    @property
    def is_defined(self) -> bool:
        """For any label."""
        return any(metrics.is_defined for metrics in self.parts)

    def result(self) -> dict[str, Any]:
        """Of the labels whose metrics these rows define."""
        defined = ((prefix, one) for prefix, one in zip(self._prefixes, self.parts, strict=True) if one.is_defined)
        return {"rows": self.rows} | {
            prefix + key: value for prefix, one in defined for key, value in one.result().items()
        }
