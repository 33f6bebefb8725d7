"""A tower's record of its epochs. It decides early stopping, and which checkpoints count."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import reduce

from upath import UPath

from pipeline.formats.document import Document
from pipeline.storage import names_in, remove
from pipeline.training.position import Position
from pipeline.training.recipe import MOST_BATCH_ROWS

# Smaller gains in the goal do not put off early stopping.
MIN_GAIN = 1e-4
PLOTTED = (
    "auc",
    "logloss",
    "normalized_entropy",
    "calibration",
    "rmse",
    "mae",
    "r2",
    "ndcg_at_10",
    "mrr",
    "group_auc",
    "goal",
)


@dataclass(frozen=True)
class Epoch:
    number: int
    rows: int
    rows_per_second: float
    loss: float
    # None until the epoch is over.
    valid: dict[str, int | float | None] | None = None
    # Seconds since 1970.
    time: float = 0.0
    # Of the weights that were validated.
    snapshot: dict[str, list[float]] = field(default_factory=dict)

    @property
    def goal(self) -> float:
        """What training stops by. With one binary label, that is the AUC."""
        assert self.valid is not None
        return self.valid.get("goal", self.valid.get("auc")) or 0

    @property
    def curves(self) -> dict[str, float]:
        """What trackers plot."""
        found = ((key, value) for key, value in (self.valid or {}).items() if key.rpartition("/")[2] in PLOTTED)
        valid = {f"valid/{key}": value for key, value in found if value is not None}
        loss = "train/loss" if "valid/goal" in valid else "train/logloss"
        return {loss: self.loss, "train/rows_per_second": self.rows_per_second, **valid}

    def displaces(self, best: Epoch) -> bool:
        """The margin is what it must gain."""
        assert self.valid is not None
        return self.goal > best.goal + (self.valid.get("margin") or 0)


@dataclass(frozen=True)
class Moment:
    """Of a checkpoint: the epochs that were finished, and the place in the next."""

    epochs: int
    position: Position | None


class _StoredProgress(Document):
    """Its version is also that of the checkpoints that it points to."""

    FORMAT = "progress"

    finished: list[Epoch]
    running: Epoch | None
    position: Position | None = None
    earlier: Moment | None = None
    most_batch_rows: int = MOST_BATCH_ROWS
    shift: float | list[float] = 0


@dataclass
class Progress:
    folder: UPath
    finished: list[Epoch] = field(default_factory=list)
    running: Epoch | None = None
    # Of the newest checkpoint, if that is within an epoch.
    position: Position | None = None
    # Of the checkpoint before it, which stays until the next is due in case the newest is damaged.
    earlier: Moment | None = None
    # The default's limit on the cluster where training began.
    most_batch_rows: int = MOST_BATCH_ROWS
    # What is added to the scores of the weights that are exported.
    shift: float | list[float] = 0

    @classmethod
    def read(cls, folder: UPath) -> Progress:
        path = folder / "progress.json"
        if not path.exists():
            return cls(folder)
        return cls(folder, **dict(_StoredProgress.read(path)))

    def write(self) -> None:
        stored = _StoredProgress(**{name: getattr(self, name) for name in _StoredProgress.model_fields})
        stored.write(self.folder / "progress.json")

    @property
    def best(self) -> Epoch:
        return reduce(lambda best, epoch: epoch if epoch.displaces(best) else best, self.finished)

    @property
    def newest(self) -> str:
        """The name of the newest checkpoint; empty if there is none."""
        return f"{self.position.epoch}-step-{self.position.step}" if self.position else str(len(self.finished) or "")

    def has_stalled(self, patience: int) -> bool:
        scores = [epoch.goal for epoch in self.finished]
        if len(scores) <= patience:
            return False
        is_flat = max(scores[-patience:]) < max(scores[:-patience]) + MIN_GAIN
        return is_flat or self.best.number <= len(scores) - patience

    def weights(self, name: int | str) -> UPath:
        """The checkpoint of what was validated."""
        return self.folder / "checkpoints" / f"weights-{name}"

    def state(self, name: int | str) -> UPath:
        """The checkpoint of what else it takes to go on: unaveraged weights and optimizer state."""
        return self.folder / "checkpoints" / f"state-{name}"

    def remember_newest(self) -> None:
        """Before it moves on to another checkpoint."""
        self.earlier = Moment(len(self.finished), self.position) if self.newest else None

    def at_earlier(self) -> Progress:
        """As it was at the checkpoint before the newest, or at the start if that is gone."""
        moment = self.earlier or Moment(0, None)
        return replace(
            self, finished=self.finished[: moment.epochs], running=None, position=moment.position, earlier=None
        )

    @property
    def needed(self) -> set[str]:
        """The folders of the checkpoints that it takes to go on."""
        names = {self.weights(self.newest).name, self.state(self.newest).name} if self.newest else set()
        return names | ({self.weights(self.best.number).name} if self.finished else set())

    def prune(self, needed: Collection[str] | None = None) -> None:
        needed = self.needed | self.at_earlier().needed if needed is None else needed
        for name in names_in(self.folder / "checkpoints"):
            if name not in needed:
                remove(self.folder / "checkpoints" / name)
