"""What a model's folder says of itself. It needs no torch."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.errors import UserError, remedied_by
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import Results
from pipeline.formats.document import Manifest
from pipeline.models.labels import Label
from pipeline.objectives.task import Task

MANIFEST = "manifest.json"
REMEDY = "Restore the model from a copy, export it again, or roll its registry back with `afnplus models`."


class ModelManifest(Manifest):
    FORMAT = "model"

    # Each one's class and settings.
    towers: dict[str, dict[str, Any]]
    combiner: Combiner
    labels: list[Label] = [Label()]
    # Added to each tower's scores, and to those of one.
    logit_offset: float | list[float] = 0
    shifts: dict[str, float | list[float]] = {}
    # Of the training files.
    text_format: dict[str, Any] = {}
    # The one that an export is checked on, while it is there.
    sample_file: str | None = None
    # The columns that its metrics come from, by their settings.
    targets: dict[str, str] = {}
    metrics: Results = {}
    # The fingerprint of each part.
    made_from: dict[str, str] = {}

    @property
    def task(self) -> Task:
        return Task(self.labels)

    def offset(self, tower: str) -> NDArray:
        return np.add(self.logit_offset, self.shifts.get(tower, 0))

    @classmethod
    def of(cls, folder: UPath) -> Self:
        if not (folder / MANIFEST).is_file():
            hint = f" Did you mean {folder / 'model'}?" if (folder / "model" / MANIFEST).is_file() else ""
            raise UserError(f"{folder} is not an exported model: it has no {MANIFEST}.{hint}")
        with remedied_by(REMEDY):
            return cls.read(folder / MANIFEST)
