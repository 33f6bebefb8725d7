"""What `prepare` records of its work."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.dataset.coverage import Coverage
from pipeline.dataset.shards import Shard
from pipeline.dataset.split_counts import SplitSummary
from pipeline.dataset.splits import CATCH_UP
from pipeline.formats.document import StageManifest
from pipeline.models.labels import Label
from pipeline.models.schema import Feature, Schema
from pipeline.objectives.task import Task

# An AUC on fewer has a standard error of about 0.05.
FEW_CLICKS = 30
# In the prepared folder: the table rows that new ids take, under SPLIT/TABLE for the split that first trains them.
NEW_ROWS = "new_rows.safetensors"


@dataclass(frozen=True)
class DayStats:
    rows: int
    clicks: int
    # Each column's share of missing cells.
    missing: dict[str, float]
    # By column: its impressions, its sum, its summed squares, and its least value. Release 0.2 had the clicks alone.
    labels: dict[str, tuple[float, float, float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class BadDay:
    reason: str
    # The version of its files, or None if it stays bad whatever they hold.
    files: str | None


@dataclass(frozen=True)
class Days:
    """Of a retrain's window, each by its ISO date."""

    first: str
    # With the version of each one's files, if it has files of its own.
    read: dict[str, str | None]
    # By this model, or by one that it started from.
    seen: list[str]
    bad: dict[str, BadDay]
    # The last good ones, which later days are held against.
    usual: dict[str, DayStats]
    # The version of each file of the newest day, so that the next run can tell those that came late.
    newest_files: list[str] | None = None


@dataclass(frozen=True)
class WarmStart:
    # The folder of the version to start from.
    version: str
    # What is left of the weight of its training rows, for the days that have passed; and of their number.
    decay: float
    rows: float
    # The mean size of its batches, which release 0.2 did not record.
    batch_rows: float | None = None


class Prepared(StageManifest):
    FORMAT = "prepared"

    features: list[Feature]
    shards: dict[str, list[Shard]]
    shuffled: Shard | None = None
    # Of all lists together.
    items_per_row: float = 0
    # What a tower's output is added to: in training, and elsewhere, where that also corrects for down-sampling.
    base_logit: float | list[float] = 0
    logit_offset: float | list[float] = 0
    labels: list[Label] = [Label()]
    # The rows of the largest that is ranked in training.
    largest_group: int = 0
    # Of the training rows, for the label that has most to teach.
    # Release 0.2 did not record it, and no default follows it there.
    click_rate: float | None = None
    # Whether the test rows are scored after the catch-up.
    tests_last: bool = False
    text_format: dict[str, Any] = {}
    # A raw file with test rows.
    sample_file: str | None = None
    targets: dict[str, str] = {}
    is_synthetic: bool = False
    # For the user: each column's name, kind and description; and what the splits go by.
    columns: list[tuple[str, str, str]] = []
    split_by: str = ""
    splits: dict[str, SplitSummary] = {}
    coverage: list[Coverage] = []
    # Of a retrain.
    days: Days | None = None
    warm_start: WarmStart | None = None
    # The live model's metrics on the whole newest day.
    forward: dict[str, Any] | None = None

    @cached_property
    def feature_schema(self) -> Schema:
        return Schema(self.features)

    @property
    def ids_per_row(self) -> float:
        """A vector's value takes the room of an id."""
        return len(self.feature_schema.singles) + self.items_per_row + self.feature_schema.vector_values

    @property
    def catches_up(self) -> bool:
        return CATCH_UP in self.shards

    @property
    def can_validate(self) -> bool:
        return any(self.has_enough_to_validate)

    @property
    def has_enough_to_validate(self) -> list[bool]:
        """For each label, whether the validation rows are enough to choose by."""
        if self.click_rate is None:
            return [True] * len(self.labels)
        valid = self.splits["valid"]
        return [
            count >= FEW_CLICKS
            for count in valid.get("events", [min(valid["clicks"], valid["rows"] - valid["clicks"])])
        ]

    @cached_property
    def task(self) -> Task:
        return Task(self.labels)

    @property
    def trials_per_row(self) -> float:
        train: Any = self.splits.get("train", {})
        return train["trials"] / train["rows"] if "trials" in train else 1

    def encoders(self, split: str = CATCH_UP) -> str:
        """The folder of those that the split's rows train with. The catch-up's are the exported model's."""
        return "final_encoders" if split == CATCH_UP and self.catches_up else "encoders"

    def rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.shards[split])
