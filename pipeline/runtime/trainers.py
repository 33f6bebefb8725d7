"""Training towers with Ray Train, side by side when there is room."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from upath import UPath

from pipeline.errors import unwrapping_user_errors
from pipeline.run.background import in_background
from pipeline.runtime.datasets import prepared_dataset
from pipeline.runtime.embedded import FOLDER_VARIABLE
from pipeline.runtime.failures import Failures
from pipeline.runtime.groups import TowerJob, WorkerGroup
from pipeline.runtime.placement import Placement
from pipeline.runtime.rendezvous import FileConfig
from pipeline.runtime.worker import DATASET, train_loop
from pipeline.settings.fit import ClusterSettings
from pipeline.storage import FENCES, OBJECT_STORES, write_json
from pipeline.training.allocator import TUNABLES

# Ray fills in the node's own value, which comes last and so wins.
WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": TUNABLES + ":${GLIBC_TUNABLES}"}
# So few train in less time than a second trainer's six processes take to start.
BRIEF_IDS = 2**23
# Workers may wait this long for one that writes a checkpoint. It is Ray that notices one that is lost.
COLLECTIVE_SECONDS = 6 * 3600
POLL_VARIABLE = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"
USERS_POLL_SECONDS = os.environ.get(POLL_VARIABLE)


class _Storage(FSSpecHandler):
    def __init__(self, folder: UPath) -> None:
        super().__init__(folder.fs)
        self._has_folders = folder.protocol not in OBJECT_STORES

    def create_dir(self, path: str, recursive: bool) -> None:
        """Credentials for one prefix may not ask after the bucket."""
        if self._has_folders:
            super().create_dir(path, recursive)


def start_trainers(
    jobs: Sequence[TowerJob], prepared: UPath, scratch: UPath, settings: ClusterSettings, placement: Placement
) -> dict[Future[None], WorkerGroup]:
    ids = sum(job.recipe.rows * job.recipe.prepared.ids_per_row * job.recipe.epochs for job in jobs)
    count = placement.towers_at_once if ids > BRIEF_IDS else 1
    # A worker waits for the next poll to report an epoch, and each poll interrupts it.
    os.environ[POLL_VARIABLE] = USERS_POLL_SECONDS or ("0.5" if ids > BRIEF_IDS else "0.1")
    scratch /= uuid.uuid4().hex[:8]
    write_json(scratch / "running", {})
    groups = [
        WorkerGroup(number, count, jobs, prepared, scratch, placement.threads, list(FENCES)) for number in range(count)
    ]
    return {in_background(partial(_fit, group, placement, settings)): group for group in groups}


def _fit(group: WorkerGroup, placement: Placement, settings: ClusterSettings) -> None:
    config: Any = TorchConfig(timeout_s=COLLECTIVE_SECONDS)
    if FOLDER_VARIABLE in os.environ:
        config = FileConfig(os.environ[FOLDER_VARIABLE], COLLECTIVE_SECONDS)
    trainer = TorchTrainer(
        partial(train_loop, group),
        datasets={DATASET: prepared_dataset(group.prepared)},
        dataset_config=DataConfig(datasets_to_split=[]),
        torch_config=config,
        scaling_config=ScalingConfig(
            num_workers=settings.workers, use_gpu=settings.gpus, resources_per_worker={"CPU": placement.worker_cpus}
        ),
        run_config=RunConfig(
            # Resuming goes by our own record; under a name that it knows, Ray Train would resume by its own.
            name=f"towers-{uuid.uuid4().hex[:8]}",
            storage_path=group.scratch.path,
            storage_filesystem=PyFileSystem(_Storage(group.scratch)),
            failure_config=FailureConfig(max_failures=settings.restarts),
            callbacks=[Failures(group.failures)],  # type: ignore[list-item]
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},  # type: ignore[call-arg]
        ),
    )
    with unwrapping_user_errors():
        trainer.fit()
