"""Training towers with Ray Train, side by side when there is room."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from upath import UPath

from pipeline.errors import unwrapping_user_errors
from pipeline.run.background import in_background
from pipeline.runtime.datasets import prepared_dataset
from pipeline.runtime.embedded import FOLDER_VARIABLE
from pipeline.runtime.failures import Failures
from pipeline.runtime.filesystem import arrow_filesystem
from pipeline.runtime.groups import MOST_READERS, TowerJob, WorkerGroup
from pipeline.runtime.orders import OneOrder, Orders
from pipeline.runtime.placement import Placement
from pipeline.runtime.rendezvous import FileConfig
from pipeline.runtime.standby import Standby
from pipeline.runtime.worker import DATASET, train_loop
from pipeline.settings.fit import ClusterSettings
from pipeline.storage import FENCES, write_json
from pipeline.training.allocator import TUNABLES

# Ray fills in the node's own value, which comes last and so wins.
WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": TUNABLES + ":${GLIBC_TUNABLES}"}
# So few train in less time than a second trainer's six processes take to start.
BRIEF_IDS = 2**23
# Workers may wait this long for one that writes a checkpoint. It is Ray that notices one that is lost.
COLLECTIVE_SECONDS = 6 * 3600
POLL_VARIABLE = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"
USERS_POLL_SECONDS = os.environ.get(POLL_VARIABLE)


def start_early(settings: ClusterSettings) -> None:
    """On embedded Ray, so that the first workers import while the data is prepared."""
    if standby := _standby(settings):
        standby.start()


def start_trainers(
    jobs: Sequence[TowerJob], prepared: UPath, scratch: UPath, settings: ClusterSettings, placement: Placement
) -> dict[Future[None], WorkerGroup]:
    ids = sum(job.recipe.rows * job.recipe.prepared.ids_per_row * job.recipe.epochs for job in jobs)
    count, readers = placement.towers_at_once if ids > BRIEF_IDS else 1, MOST_READERS
    if FOLDER_VARIABLE in os.environ:
        # Its workers reserve no CPUs, so Ray would not keep the readers to those that are left.
        spare = int(ray.cluster_resources()["CPU"]) // (count * settings.workers) - placement.threads
        readers = min(max(spare, 1), MOST_READERS)
    else:
        # A worker waits for the next poll to report an epoch, and each poll interrupts it.
        os.environ[POLL_VARIABLE] = USERS_POLL_SECONDS or ("0.5" if ids > BRIEF_IDS else "0.1")
    scratch /= uuid.uuid4().hex[:8]
    write_json(scratch / "running", {})
    groups = [
        WorkerGroup(number, count, jobs, prepared, scratch, placement.threads, list(FENCES), readers)
        for number in range(count)
    ]
    return {in_background(partial(_fit, group, placement, settings)): group for group in groups}


def _fit(group: WorkerGroup, placement: Placement, settings: ClusterSettings) -> None:
    if not (standby := _standby(settings)):
        config = TorchConfig(timeout_s=COLLECTIVE_SECONDS)
        return _run(OneOrder(group), settings, config, {"CPU": placement.worker_cpus}, group.scratch)
    # The user may edit a tower's code between two jobs.
    is_built_in = all(job.recipe.tower["_target_"].startswith("pipeline.") for job in group.jobs)
    return standby.train(group, may_stay=is_built_in and not settings.gpus)


def _standby(settings: ClusterSettings) -> Standby | None:
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return None

    def run(orders: Orders) -> None:
        # An idle worker leaves the CPUs to other tasks, and Ray refuses one that reserves nothing.
        _run(orders, settings, FileConfig(folder, COLLECTIVE_SECONDS), {"CPU": 0, "memory": 1}, UPath(orders.folder))

    return Standby(Path(folder), (settings.workers, settings.gpus, settings.restarts), run)


def _run(
    orders: Orders | OneOrder, settings: ClusterSettings, config: Any, each: dict[str, float], storage: UPath
) -> None:
    trainer = TorchTrainer(
        partial(train_loop, orders),
        datasets={DATASET: prepared_dataset()},
        dataset_config=DataConfig(datasets_to_split=[]),
        torch_config=config,
        scaling_config=ScalingConfig(num_workers=settings.workers, use_gpu=settings.gpus, resources_per_worker=each),
        run_config=RunConfig(
            # Resuming goes by our own record; under a name that it knows, Ray Train would resume by its own.
            name=f"towers-{uuid.uuid4().hex[:8]}",
            storage_path=storage.path,
            storage_filesystem=arrow_filesystem(storage),
            failure_config=FailureConfig(max_failures=settings.restarts),
            callbacks=[Failures(orders)],  # type: ignore[list-item]
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},  # type: ignore[call-arg]
        ),
    )
    with unwrapping_user_errors():
        trainer.fit()
