"""What each Ray Train worker runs."""

import gc
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.data import DataIterator
from ray.train.collective import broadcast_from_rank_zero

from pipeline.errors import Damaged, UserError
from pipeline.run.background import repeating
from pipeline.runtime.datasets import started, stream_rows
from pipeline.runtime.embedded import FOLDER_VARIABLE
from pipeline.runtime.groups import TowerJob, WorkerGroup
from pipeline.runtime.orders import OneOrder, Orders
from pipeline.storage import FENCES, write_json
from pipeline.training.allocator import keep_freed_memory, release_freed_memory
from pipeline.training.kernels import load_kernels, require_supported_cards
from pipeline.training.progress import Epoch
from pipeline.training.table_rows import TableRows
from pipeline.training.threads import keep_one_team

DATASET = "prepared"
PULSE_SECONDS = 2


def train_loop(orders: Orders | OneOrder) -> None:
    # Collecting garbage would take a fifth of the time of these imports, and Ray Data starts its processes meanwhile.
    gc.disable()
    with ThreadPoolExecutor(1) as pool:
        dataset = pool.submit(lambda: started(ray.train.get_dataset_shard(DATASET)))
        # Only workers import TorchRec: its CUDA build fails on a node without a driver, such as a head.
        load_kernels()
        import_module("pipeline.training.loop")
    gc.freeze()
    gc.enable()
    keep_freed_memory()
    for group in orders:
        _serve(group, dataset.result())
        dist.barrier()
        if dist.get_rank() == 0:
            orders.finish()


def _serve(group: WorkerGroup, dataset: DataIterator) -> None:
    FENCES[:] = group.fences
    is_last_call, is_abandoned = threading.Event(), threading.Event()

    def keep_in_touch() -> None:
        if (group.scratch / "running").exists():
            write_json(group.pulse, time.time())
        else:
            is_abandoned.set()
        if group.last_call.exists():
            is_last_call.set()

    def require_job() -> None:
        """A script's Ray outlasts a job that fails or is interrupted, and its workers must not."""
        if is_abandoned.is_set():
            raise UserError("The job has ended.")

    def wants_checkpoint() -> bool:
        require_job()
        return is_last_call.is_set()

    FENCES.append(require_job)
    with repeating(keep_in_touch, PULSE_SECONDS) if dist.get_rank() == 0 else nullcontext():
        _train_towers(group, dataset, wants_checkpoint)


def _train_towers(group: WorkerGroup, dataset: DataIterator, wants_checkpoint: Callable[[], bool]) -> None:
    from pipeline.training.loop import TowerLoop

    keep_one_team(group.threads)
    torch.set_flush_denormal(True)
    prepared, is_first = group.jobs[0].recipe.prepared, dist.get_rank() == 0
    source = partial(stream_rows, dataset, group.prepared, prepared.ids_per_row, group.readers)
    table_rows, device = partial(TableRows.load, group.prepared), ray.train.torch.get_device()
    if device.type == "cuda":
        require_supported_cards()
        torch.cuda.set_device(device)
    for index, job in enumerate(group.jobs):
        if not broadcast_from_rank_zero(is_first and group.take(index)):
            continue
        try:
            TowerLoop(job.recipe, table_rows, source, job.stage.folder, device).run(
                partial(_report, job), wants_checkpoint
            )
        except Damaged:
            raise
        except UserError as error:
            raise UserError(f"{job.name}: {error}") from None
        dist.barrier()
        if is_first:
            job.finish()
        # Its tables make room for the next tower's.
        gc.collect()
        release_freed_memory()
        torch.cuda.empty_cache()


def _report(job: TowerJob, epoch: Epoch) -> None:
    """For the dashboard, which embedded Ray lacks. It waits for Ray Train's next poll."""
    if FOLDER_VARIABLE not in os.environ:
        ray.train.report({"tower": job.name, "epoch": epoch.number, **epoch.curves})
