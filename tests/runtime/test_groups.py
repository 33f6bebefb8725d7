from dataclasses import replace

import pytest

from pipeline.dataset.shards import Shard
from pipeline.run.folder import Run
from pipeline.runtime.groups import TowerJob
from pipeline.storage import locate
from pipeline.training.progress import Epoch, Progress
from tests.training.harness import make_recipe


def begin(folder, rows, *overrides):
    recipe = make_recipe("dnn", {"train": [Shard("all", rows)]}, *overrides)
    return TowerJob("dnn", recipe, Run(locate(str(folder)), False).tower("dnn"), "same", None).begun()


@pytest.mark.parametrize(
    ("rows", "gpus", "batch"), [(10**9, True, 32_768), (10**7, True, 8192), (10**6, True, 4096), (10**9, False, 4096)]
)
def test_a_large_log_gives_each_gpu_a_full_batch(tmp_path, rows, gpus, batch):
    assert begin(tmp_path, rows, "cluster.workers=8", f"cluster.gpus={gpus}").recipe.batch_size == batch


def test_a_resumed_tower_keeps_its_batch_on_another_cluster(tmp_path):
    job = begin(tmp_path, 10**9, "cluster.workers=8", "cluster.gpus=true")
    replace(Progress.read(job.stage.folder), finished=[Epoch(1, 1, 1.0, 0.5)]).write()
    assert begin(tmp_path, 10**9, "cluster.workers=2").recipe.batch_size == 32_768
