"""Towers that wait for workers. A group of workers takes one after another, and so starts and imports only once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from upath import UPath

from pipeline.dataset.splits import CATCH_UP
from pipeline.run.folder import Trained
from pipeline.run.stage import Stage
from pipeline.storage import create_json, is_local, names_in, read_json, remove, write_json
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe, most_batch_rows

MOST_READERS = 4


@dataclass(frozen=True)
class TowerJob:
    name: str
    recipe: Recipe
    stage: Stage[Trained]
    fingerprint: str
    tensorboard: UPath
    # A comparison needs only the logits.
    is_exported: bool = True

    def begun(self) -> TowerJob:
        """Afresh, unless it has begun before. Then its default batch size stays, whatever the cluster is now."""
        # One that had finished is here because it has lost files.
        if self.stage.started_as() != self.fingerprint or self.stage.manifest():
            self.stage.start_afresh(self.fingerprint)
        if not (progress := Progress.read(self.stage.folder)).newest:
            progress.most_batch_rows = most_batch_rows(self.recipe.settings.cluster)
            progress.write()
        return replace(self, recipe=replace(self.recipe, most_batch_rows=progress.most_batch_rows))

    def finish(self) -> None:
        """Only the checkpoints that get exported stay, since the others take several times the tables' size."""
        progress, prepared = Progress.read(self.stage.folder), self.recipe.prepared
        last = [progress.weights(CATCH_UP), progress.state(CATCH_UP)]
        kept = [path.name for path in (last if prepared.catches_up else [progress.weights(progress.best.number)])]
        # They carry their own checksums, and an exported model no longer needs them.
        self.stage.finish(Trained(prepared=prepared.fingerprint, tower=self.recipe.tower), ("checkpoints/",))
        if self.is_exported:
            progress.prune(kept)
        else:
            remove(self.stage.folder / "checkpoints")


@dataclass(frozen=True)
class WorkerGroup:
    """One trainer's part. Each of `count` starts on the job of its number, and later jobs go to the first free."""

    number: int
    count: int
    jobs: Sequence[TowerJob]
    prepared: UPath
    # Of all the groups.
    scratch: UPath
    threads: int
    # The driver's.
    fences: Sequence[Callable[[], None]] = ()
    # The tasks that read for each worker at once.
    readers: int = MOST_READERS

    @property
    def pulse(self) -> UPath:
        """Rewritten every few seconds while its workers are up."""
        return self.scratch / f"pulse-{self.number}"

    @property
    def last_call(self) -> UPath:
        """Appears when the job is about to end, and wants a checkpoint."""
        return self.scratch / "last-call"

    @property
    def failures(self) -> UPath:
        """Has a file with the cause of each."""
        return self.scratch / "failures" / str(self.number)

    def last_pulse(self) -> float | None:
        """None before the first, and on some servers for a moment while it is rewritten."""
        with suppress(FileNotFoundError):
            return read_json(self.pulse)
        return None

    def take(self, index: int) -> bool:
        """Also true for the job that it had when it was restarted."""
        # Once any group has failed, the driver removes the folder, and none begins another job.
        if self.jobs[index].stage.manifest() or not (self.scratch / "running").exists():
            return False
        if index < self.count:
            return index == self.number
        claim, taken = self.scratch / f"claim-{index}", self.scratch / "taken" / f"{index:06}"
        with suppress(FileExistsError):
            # Locally `create_json` needs hard links, which some mounts lack.
            if is_local(claim):
                Path(claim.path).touch(exist_ok=False)
            else:
                create_json(claim, self.number)
            write_json(taken, self.number)
        return taken.exists() and _taker(taken) == self.number

    def begun(self) -> list[TowerJob]:
        taken = (
            int(name)
            for name in names_in(self.scratch / "taken")
            if _taker(self.scratch / "taken" / name) == self.number
        )
        return [self.jobs[index] for index in (self.number, *taken)]


# A claim never changes, and each attempt has a folder of its own.
_taker = cache(read_json)
