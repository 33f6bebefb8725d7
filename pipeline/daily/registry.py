"""A folder of immutable model versions, and a pointer to the live one.

The pointer is the newest of a row of numbered files. To move it is to create the next, which is atomic, and
which only one of two racing writers can do.
"""

import fnmatch
import time
from dataclasses import dataclass
from typing import Any

from pydantic import Field, computed_field
from upath import UPath

from pipeline.daily.gate import Decision
from pipeline.dataset.manifest import Days
from pipeline.dataset.split_counts import SplitSummary
from pipeline.errors import Damaged, UserError, did_you_mean, remedied_by
from pipeline.evaluation.metrics import Results
from pipeline.formats.document import Document, StageManifest
from pipeline.models.labels import Label
from pipeline.run.stage import Stage
from pipeline.serving.manifest import REMEDY, ModelManifest
from pipeline.settings.fit import ENSEMBLE
from pipeline.storage import creates_atomically, locate, names_in, remove

MARKER, RECORD = "registry.json", "version.json"


class _Marker(Document):
    """Its version is also that of the pointer, the records and the optimizers' state."""

    FORMAT = "registry"


class Record(_Marker):
    name: str
    created: float = Field(default_factory=time.time)
    date: str
    # Fingerprints: of the settings that shape its features and towers, and of all its settings and files.
    lineage: str
    request: str
    # The version that it started from.
    base: str | None
    # Every column that the log is known to have had.
    columns: list[str]
    days: Days
    splits: dict[str, SplitSummary]
    epochs: dict[str, int]
    counted_rows: float
    batch_rows: float | None = None
    labels: list[Label] = [Label()]
    metrics: Results
    # The live model's metrics on the whole of this version's day, before anything had learned it.
    forward: dict[str, Any] | None = None
    decision: Decision

    @property
    def expected(self) -> dict[str, Any]:
        """The metrics that best foretell its next day's."""
        return self.forward or self.metrics[ENSEMBLE]["test"]


class Pointer(_Marker):
    # Of its file.
    number: int = Field(default=0, exclude=True)
    action: str = ""
    time: float = 0
    # The live version last, and before it those that rollbacks go to.
    stack: list[str] = []
    ever_live: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def live(self) -> str | None:
        return self.stack[-1] if self.stack else None


class PointerMoved(UserError):
    pass


def model_folder(location: str) -> UPath:
    """The folder itself or, of a registry, its live version's."""
    folder = locate(location)
    if not (folder / MARKER).is_file():
        return folder
    registry = Registry.open(folder)
    if (live := registry.pointer().live) is None:
        raise UserError(f"The registry {folder} has no live version yet.")
    return registry.version(live) / "model"


@dataclass(frozen=True)
class Registry:
    folder: UPath

    @classmethod
    def open(cls, folder: UPath, may_be_new: bool = False) -> Registry:
        if (folder / MARKER).is_file():
            _Marker.read(folder / MARKER)
        elif not may_be_new:
            raise UserError(f"{folder} is not a registry: it has no {MARKER}.")
        elif folder.is_file() or set(names_in(folder)) - {"lost+found"}:
            raise UserError(f"registry={folder} holds files that afnplus did not write. Choose an empty folder.")
        return cls(folder)

    def create(self) -> None:
        self._require_atomic_creation()
        try:
            if not (self.folder / MARKER).is_file():
                _Marker().write(self.folder / MARKER)
        except OSError as error:
            raise UserError(f"Cannot write to registry={self.folder}: {error}") from error

    def _require_atomic_creation(self) -> None:
        if not creates_atomically(self.folder):
            raise UserError(
                f"registry={self.folder} is on storage that cannot create a file only if it is absent, so two "
                "jobs could overwrite each other. Keep it on a mounted file system, S3, Google Cloud Storage or Azure."
            )

    def version(self, name: str) -> UPath:
        return self.folder / "versions" / name

    def work(self, name: str) -> UPath:
        return self.folder / "work" / name

    def record(self, name: str) -> Record:
        with remedied_by("Restore it from a copy or, unless that version is live, delete its folder."):
            return Record.read(self.version(name) / RECORD)

    def records(self, since: str = "") -> list[Record]:
        """Oldest first. A version exists once it has its record."""
        names = (name for name in names_in(self.folder / "versions") if name >= since)
        records = (self.record(name) for name in names if self.has_record(name))
        return sorted(records, key=lambda record: (record.date, record.created))

    def commit(self, record: Record) -> None:
        """After all else of the version has been written."""
        record.create(self.version(record.name) / RECORD)

    def has_record(self, name: str) -> bool:
        return (self.version(name) / RECORD).is_file()

    def has_model(self, name: str) -> bool:
        return (self.version(name) / "model" / "manifest.json").is_file()

    def require_whole_model(self, name: str, part: str) -> None:
        anew = "A retrain with from_scratch=true gate.enabled=false checks.enabled=false needs only its encoders."
        with remedied_by(f"{REMEDY} {anew}"):
            ModelManifest.of(model := self.version(name) / "model").require_whole(model, part)

    def lost_optimizers(self, name: str) -> str | None:
        """Names a file that a warm start needs and cannot have. Release 0.2 listed none."""
        try:
            return Stage(self.version(name) / "optimizers", StageManifest, "retrain").lost_file()
        except Damaged as error:
            return error.finding

    def find(self, start: str) -> str:
        """The version whose name begins so, as it does with its date."""
        names = [record.name for record in self.records()]
        matches = [name for name in names if name.startswith(start)]
        if len(matches) > 1:
            raise UserError(f"version={start} could be any of {', '.join(matches[-5:])}.")
        if not matches:
            raise UserError(f"{self.folder} has no version {start}.{did_you_mean(start, names)}")
        return matches[0]

    def pointer(self) -> Pointer:
        if not (names := fnmatch.filter(names_in(self.folder / "live"), "[0-9]" * 8 + ".json")):
            return Pointer()
        path = self.folder / "live" / names[-1]
        with remedied_by("Delete it, and then promote the version that is to be live with `afnplus models`."):
            return Pointer.read(path).model_copy(update={"number": int(path.stem)})

    def promote(self, name: str, seen: Pointer) -> None:
        """Only if the pointer is still as it was seen."""
        if name != seen.live:
            self._move(seen, "promote", [*(other for other in seen.stack if other != name), name])

    def roll_back(self, seen: Pointer) -> None:
        if len(seen.stack) < 2:
            raise UserError(f"{self.folder} has no earlier live version to roll back to.")
        self._move(seen, "rollback", seen.stack[:-1])

    def _move(self, seen: Pointer, action: str, stack: list[str]) -> None:
        self._require_atomic_creation()
        if not self.has_model(stack[-1]):
            raise UserError(f"The model of version {stack[-1]} has been deleted, by keep_versions.")
        model = self.version(stack[-1]) / "model"
        if lost := ModelManifest.of(model).lost_file(model):
            raise UserError(f"Version {stack[-1]} cannot go live: {lost}.")
        moved = Pointer(action=action, time=time.time(), stack=stack, ever_live=sorted({*seen.ever_live, stack[-1]}))
        try:
            moved.create(self.folder / "live" / f"{seen.number + 1:08}.json")
        except FileExistsError as error:
            raise PointerMoved("Another job has just changed the live version. Look at it, and try again.") from error

    def retain(self, count: int) -> None:
        """Deletes the weights of all but the last versions made, the live one and the one before it. Records stay."""
        names = [name for name in names_in(self.folder / "versions") if "model" in names_in(self.version(name))]
        records = [self.record(name) for name in names if self.has_record(name)]
        for record in sorted(records, key=lambda record: record.created)[:-count]:
            if record.name not in self.pointer().stack[-2:]:
                # The manifest goes first, so that a half-deleted model is never promoted.
                for part in ("model/manifest.json", "optimizers", "onnx", "model"):
                    remove(self.version(record.name) / part)
