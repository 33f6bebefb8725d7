"""Training towers with Ray Train, side by side when there is room."""

import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray._private.state import available_resources_per_node
from ray.train import RunConfig, ScalingConfig, WorkerGroupError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer, DatasetsCallback, PlacementGroupCleanerCallback

from pipeline.errors import unwrapping_user_errors
from pipeline.settings.fit import FitSettings
from pipeline.stages.placement import place
from pipeline.stages.run import Run
from pipeline.stages.terminal import Terminal
from pipeline.stages.tracking import write_events
from pipeline.stages.worker import TowerJob, WorkerBackend, run_worker
from pipeline.storage import remove
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe

POLL_SECONDS = 0.5
SETTLE_SECONDS = 5


class LeanTrainer(DataParallelTrainer):
    """Without two helper processes, each of which costs seconds to start.

    Workers read their own data, so they need no dataset manager. The placement group ends with this
    job, so it needs no cleaner; without a dashboard, the cleaner also stalls each tower's end for 12 s.
    """

    def _create_default_callbacks(self) -> list[Any]:
        unneeded = DatasetsCallback | PlacementGroupCleanerCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unneeded)]


def train_towers(run: Run, settings: FitSettings, fingerprints: Mapping[str, str], terminal: Terminal) -> None:
    """Trains the towers named in `fingerprints`, each from its newest checkpoint if it has begun."""
    prepared = run.finished(run.prepared, "prepare")
    placement = place(settings.cluster, len(fingerprints), _nodes())
    scaling = ScalingConfig(
        num_workers=settings.cluster.workers,
        use_gpu=settings.cluster.gpus,
        # Ray refuses a worker that reserves nothing at all.
        resources_per_worker={"CPU": placement.cpus_per_worker or 0.01},
    )

    def start(name: str) -> Future[None]:
        stage = run.tower(name)
        if stage.started_as() != fingerprints[name]:
            stage.start_afresh(fingerprints[name])
        recipe = Recipe.of(settings, name, prepared)
        threads = max(placement.cpus_per_worker, 1)
        job = TowerJob(recipe, run.prepared.folder, stage.folder, threads, settings.cluster.gpus)
        return _in_background(partial(_fit_through_failures, job, scaling, settings.cluster.restarts, terminal))

    waiting, running, logged = list(fingerprints), dict[Future[None], str](), dict[str, int]()
    with terminal.progress():
        while waiting or running:
            while waiting and len(running) < placement.towers_at_once:
                name = waiting.pop(0)
                running[start(name)] = name
            finished, _ = wait(running, POLL_SECONDS, FIRST_COMPLETED)
            for future, name in list(running.items()):
                stage = run.tower(name)
                stage.folder.fs.invalidate_cache()
                progress = Progress.read(stage.folder)
                if len(progress.finished) > logged.get(name, 0):
                    write_events(run.tensorboard / name, progress.finished)
                    logged[name] = len(progress.finished)
                if future in finished:
                    future.result()
                    del running[future]
                    stage.finish(prepared=prepared["fingerprint"], tower=settings.towers[name])
                line = _describe(progress, settings.train.epochs, future in finished, terminal.redraws)
                terminal.update(name, f"{name.ljust(max(map(len, fingerprints)))}  {line}")


def _nodes() -> list[dict[str, float]]:
    """Each node's GPUs, and the CPUs that nothing else holds. Finished tasks take a moment to give theirs back."""
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    deadline = time.monotonic() + SETTLE_SECONDS
    while ray.available_resources().get("CPU") != ray.cluster_resources().get("CPU") and time.monotonic() < deadline:
        time.sleep(0.1)
    free = available_resources_per_node()
    return [{**total, "CPU": free.get(node, {}).get("CPU", 0)} for node, total in totals.items()]


def _in_background(work: Callable[[], None]) -> Future[None]:
    """On a daemon thread, which Ctrl-C need not wait for."""
    future: Future[None] = Future()

    def fit() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return future


def _fit_through_failures(job: TowerJob, scaling: ScalingConfig, restarts: int, terminal: Terminal) -> None:
    """Ray Train's own restarts would also repeat a mistake of the user's."""
    for restart in range(1, restarts + 1):
        try:
            return _fit(job, scaling)
        except WorkerGroupError:
            terminal.say(f"{job.folder.name} lost a worker, and goes on from its checkpoint ({restart} of {restarts}).")
    return _fit(job, scaling)


def _fit(job: TowerJob, scaling: ScalingConfig) -> None:
    # Resuming goes by our own record; under a name that it knows, Ray Train would resume by its own.
    scratch = job.folder / "ray"
    config = RunConfig(
        name=f"{job.folder.name}-{uuid.uuid4().hex[:8]}",
        storage_path=scratch.path,
        storage_filesystem=PyFileSystem(FSSpecHandler(scratch.fs)),
    )
    trainer = LeanTrainer(
        partial(run_worker, job), backend_config=WorkerBackend(), scaling_config=scaling, run_config=config
    )
    with unwrapping_user_errors():
        trainer.fit()
    remove(scratch)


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
