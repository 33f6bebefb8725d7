"""Training towers, each from its newest checkpoint if it has one, and showing how they do."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from importlib import import_module

from pipeline.errors import Damaged
from pipeline.run.folder import Run
from pipeline.run.signals import TERMINATED
from pipeline.run.terminal import Terminal
from pipeline.run.tracking import write_events
from pipeline.runtime.groups import TowerJob, WorkerGroup
from pipeline.runtime.nodes import resources
from pipeline.runtime.placement import place
from pipeline.runtime.trainers import start_trainers
from pipeline.runtime.waiting import Wait
from pipeline.settings.fit import FitSettings
from pipeline.storage import names_in, read_json, scratch_folder, write_json
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe

POLL_SECONDS = 0.5
# Kubernetes kills a pod 30 s after SIGTERM, by default.
GRACE_SECONDS = 20


def train_towers(
    run: Run,
    jobs: Sequence[TowerJob],
    settings: FitSettings,
    terminal: Terminal,
    may_grow: bool,
    next_modules: Sequence[str],
) -> None:
    """`may_grow` says whether the cluster can gain nodes. `next_modules` are imported while the workers start."""
    jobs, cluster = [job.begun() for job in jobs], settings.cluster
    placement = place(cluster, len(jobs), *resources(), may_grow)
    each = {"CPU": placement.worker_cpus} | ({"GPU": 1} if cluster.gpus else {})
    room = Wait(cluster.workers, "worker", each, cluster.wait_minutes, terminal.say) if may_grow else None
    with scratch_folder(run.folder / ".ray") as scratch, terminal.progress():
        groups = start_trainers(jobs, run.prepared.folder, scratch, cluster, placement)
        try:
            for module in next_modules:
                import_module(module)
            _watch(groups, settings, terminal, room)
        except KeyboardInterrupt:
            if TERMINATED.is_set():
                _save_checkpoints(groups, terminal)
            raise


def _save_checkpoints(groups: Mapping[Future[None], WorkerGroup], terminal: Terminal) -> None:
    def moment(job: TowerJob) -> str | None:
        return None if job.stage.manifest() else Progress.read(job.stage.folder).newest

    training = (group.begun()[-1] for group in groups.values() if group.pulse.exists())
    pending = [(job, before) for job in training if (before := moment(job)) is not None]
    write_json(next(iter(groups.values())).last_call, {})
    deadline = time.monotonic() + GRACE_SECONDS
    for job, before in pending:
        while moment(job) == before and time.monotonic() < deadline and wait(groups, POLL_SECONDS).not_done:
            pass
        terminal.say(f"{job.name} {'had no time to save' if moment(job) == before else 'has saved'} a checkpoint.")


def _watch(
    groups: Mapping[Future[None], WorkerGroup], settings: FitSettings, terminal: Terminal, room: Wait | None
) -> None:
    running, finished, logged, restarts = set(groups), set[str](), Counter[str](), Counter[int]()
    while running:
        running = wait(running, POLL_SECONDS, FIRST_COMPLETED).not_done
        if room and running:
            room.check([group.last_pulse() for group in groups.values()])
        for group in groups.values():
            width, begun = max(len(job.name) for job in group.jobs), group.begun()
            for job in (job for job in begun if job.name not in finished):
                finished |= {job.name} if job.stage.manifest() else set()
                progress = Progress.read(job.stage.folder)
                if len(progress.finished) > logged[job.name]:
                    write_events(job.tensorboard, progress.finished)
                    logged[job.name] = len(progress.finished)
                line = _describe(progress, job.recipe, job.name in finished, terminal.redraws)
                terminal.update(job.name, f"{job.name.ljust(width)}  {line}")
            for name in names_in(group.failures)[restarts[group.number] : settings.cluster.restarts]:
                restarts[group.number] += 1
                terminal.say(
                    f"{begun[-1].name} {read_json(group.failures / name)}, and goes on from its checkpoint "
                    f"({restarts[group.number]} of {settings.cluster.restarts})."
                )
        # What is damaged gets made again, and nothing may still be reading or writing it then.
        for future in (future for future in groups if future.done()):
            if not (running and isinstance(future.exception(), Damaged)):
                future.result()


def _describe(progress: Progress, recipe: Recipe, is_done: bool, within_epochs: bool) -> str:
    epoch = progress.running if within_epochs and progress.running else None
    epoch = epoch or (progress.finished[-1] if progress.finished else None)
    if epoch is None:
        return "waiting for its workers and first results"
    line = f"epoch {epoch.number:>2}/{recipe.epochs}  {epoch.rows_per_second:>9,.0f} rows/s  loss {epoch.loss:.4f}"
    if progress.finished:
        line += f"  valid {recipe.prepared.task.goal_title} {progress.finished[-1].goal:.4f}"
    if is_done:
        line += f"  kept epoch {progress.best.number} ({progress.best.goal:.4f})"
    return line
