"""Training towers, each from its newest checkpoint if it has one, and showing how they do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from importlib import import_module

from pipeline.run.folder import Run
from pipeline.run.terminal import Terminal
from pipeline.run.tracking import write_events
from pipeline.runtime.groups import TowerJob, WorkerGroup
from pipeline.runtime.trainers import start_trainers
from pipeline.settings.fit import FitSettings
from pipeline.storage import names_in, read_json, scratch_folder
from pipeline.training.progress import Progress

POLL_SECONDS = 0.5


def train_towers(
    run: Run, jobs: Sequence[TowerJob], settings: FitSettings, terminal: Terminal, next_modules: Sequence[str]
) -> None:
    """`next_modules` are imported while the workers start."""
    for job in jobs:
        # One that had finished is here because it has lost files.
        if job.stage.started_as() != job.fingerprint or job.stage.manifest():
            job.stage.start_afresh(job.fingerprint)
    with scratch_folder(run.folder / ".ray") as scratch, terminal.progress():
        groups = start_trainers(jobs, run.prepared.folder, scratch, settings.cluster)
        for module in next_modules:
            import_module(module)
        _watch(groups, settings, terminal)


def _watch(groups: Mapping[Future[None], WorkerGroup], settings: FitSettings, terminal: Terminal) -> None:
    running, finished, logged, restarts = set(groups), set[str](), Counter[str](), Counter[int]()
    while running:
        ended, running = wait(running, POLL_SECONDS, FIRST_COMPLETED)
        for group in groups.values():
            width, begun = max(len(job.name) for job in group.jobs), group.begun()
            for job in (job for job in begun if job.name not in finished):
                finished |= {job.name} if job.stage.manifest() else set()
                progress = Progress.read(job.stage.folder)
                if len(progress.finished) > logged[job.name]:
                    write_events(job.tensorboard, progress.finished)
                    logged[job.name] = len(progress.finished)
                line = _describe(progress, job.recipe.epochs, job.name in finished, terminal.redraws)
                terminal.update(job.name, f"{job.name.ljust(width)}  {line}")
            for name in names_in(group.failures)[restarts[group.number] : settings.cluster.restarts]:
                restarts[group.number] += 1
                terminal.say(
                    f"{begun[-1].name} {read_json(group.failures / name)}, and goes on from its checkpoint "
                    f"({restarts[group.number]} of {settings.cluster.restarts})."
                )
        for future in ended:
            future.result()


def _describe(progress: Progress, epochs: int, is_done: bool, within_epochs: bool) -> str:
    epoch = progress.running if within_epochs and progress.running else None
    epoch = epoch or (progress.finished[-1] if progress.finished else None)
    if epoch is None:
        return "waiting for its workers and first results"
    line = f"epoch {epoch.number:>2}/{epochs}  {epoch.rows_per_second:>9,.0f} rows/s  loss {epoch.loss:.4f}"
    if progress.finished:
        line += f"  valid AUC {progress.finished[-1].auc:.4f}"
    if is_done:
        line += f"  kept epoch {progress.best.number} ({progress.best.auc:.4f})"
    return line
