from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from ray.train import WorkerGroupError

from pipeline.errors import Unavailable
from pipeline.runtime import trainers
from pipeline.runtime.failures import Failures
from pipeline.runtime.groups import WorkerGroup
from pipeline.runtime.orders import OneOrder
from pipeline.runtime.placement import Placement
from pipeline.storage import locate, read_json
from tests.support import run_stage, settings


def group_in(folder):
    return WorkerGroup(0, 1, [], locate(str(folder)), locate(str(folder)), 1)


@pytest.mark.usefixtures("shared_ray")
def test_an_exception_in_a_worker_is_shown_as_itself(tmp_path):
    broken = "towers=[lr]", "towers.lr._target_=tests.plugin.Broken"
    with pytest.raises(WorkerGroupError, match=r"(?s)plugin\.py.*KeyError: 'no such field'"):
        run_stage("fit", tmp_path, "data.synthetic.rows=1000", "cluster.restarts=0", *broken)


def test_a_restart_for_an_exception_names_it_and_no_lost_worker(tmp_path):
    Failures(OneOrder(group := group_in(tmp_path))).after_exception(None, {1: KeyError("no such field")})
    assert list(map(read_json, group.failures.iterdir())) == ["failed with \"KeyError: 'no such field'\""]


def test_a_full_disk_uses_no_restart(tmp_path):
    errors = {0: RuntimeError("Connection closed by peer"), 1: OSError(28, "No space left on device")}
    with pytest.raises(Unavailable, match=r"^Storage failed: No space left on device\. Once"):
        Failures(OneOrder(group_in(tmp_path))).after_exception(None, errors)


@pytest.mark.parametrize("is_embedded", [True, False])
def test_workers_wait_hours_for_one_that_writes_a_checkpoint(tmp_path, monkeypatch, is_embedded):
    monkeypatch.setattr(trainers, "TorchTrainer", trainer := Mock())
    monkeypatch.setattr(trainers, "prepared_dataset", Mock())
    monkeypatch.setenv(trainers.FOLDER_VARIABLE, str(tmp_path))
    if not is_embedded:
        monkeypatch.delenv(trainers.FOLDER_VARIABLE)
    with pytest.raises(RuntimeError, match="ended before") if is_embedded else nullcontext():
        trainers._fit(group_in(tmp_path), Placement(1, 1), settings().cluster)
    assert trainer.call_args.kwargs["torch_config"].timeout_s == 6 * 3600
