import pytest
from ray.train import WorkerGroupError

from pipeline.errors import Unavailable
from pipeline.runtime.failures import Failures
from pipeline.storage import locate, read_json
from tests.support import run_stage


@pytest.mark.usefixtures("shared_ray")
def test_an_exception_in_a_worker_is_shown_as_itself(tmp_path):
    broken = "towers=[lr]", "towers.lr._target_=tests.plugin.Broken"
    with pytest.raises(WorkerGroupError, match=r"(?s)plugin\.py.*KeyError: 'no such field'"):
        run_stage("fit", tmp_path, "data.synthetic.rows=1000", "cluster.restarts=0", *broken)


def test_a_restart_for_an_exception_names_it_and_no_lost_worker(tmp_path):
    Failures(folder := locate(str(tmp_path))).after_exception(None, {1: KeyError("no such field")})
    assert list(map(read_json, folder.iterdir())) == ["failed with \"KeyError: 'no such field'\""]


def test_a_full_disk_uses_no_restart(tmp_path):
    errors = {0: RuntimeError("Connection closed by peer"), 1: OSError(28, "No space left on device")}
    with pytest.raises(Unavailable, match=r"^Storage failed: No space left on device\. Once"):
        Failures(locate(str(tmp_path))).after_exception(None, errors)
