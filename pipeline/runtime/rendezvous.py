"""Where embedded Ray's workers find each other. Ray's own TorchConfig listens on every interface, and asks DNS."""

import gc
import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig


@dataclass
class FileConfig(BackendConfig):
    folder: str
    timeout_s: int
    # TorchTrainer chooses it.
    backend: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    # NCCL needs each worker to see its neighbours' GPUs.
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        file = f"file://{backend_config.folder}/{uuid.uuid4().hex}"
        worker_group.execute(_join, backend_config.backend, file, timedelta(seconds=backend_config.timeout_s))


def _join(backend: str, file: str, timeout: timedelta) -> None:
    # Collecting garbage would take a fifth of the time of the imports, after which `train_loop` turns it on again.
    gc.disable()
    # Not in Ray Train's controller, whose start would take twice as long.
    import torch.distributed as dist

    context = ray.train.get_context()
    # TorchRec reads its place among the nodes from these.
    os.environ.update(LOCAL_RANK=str(context.get_local_rank()), LOCAL_WORLD_SIZE=str(context.get_local_world_size()))
    dist.init_process_group(backend, file, timeout, rank=context.get_world_rank(), world_size=context.get_world_size())
