import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest
import ray
import torch

from tests.jobs.commands import AFNPLUS, afnplus, environment
from tests.support import metrics_of

# Runs in every Python process of the job. It records, and stops, any attempt to reach another host.
NETWORK_GUARD = """
import os, sys

def guard(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(os.environ["GUARD_LOG"], "a") as log:
            print(sys.argv[0], event, host, file=log)
        raise OSError("not loopback")

sys.addaudithook(guard)
"""


def test_help_lists_the_jobs_and_imports_nothing_heavy():
    assert all(job in afnplus("--help").stdout for job in ("fit", "prepare", "train", "combine", "evaluate", "predict"))
    script = "import sys, jobs.cli; print({'torch', 'ray', 'hydra', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("command", "sentence"),
    [
        ("fitt", "Did you mean 'fit'?"),
        ("fit train.epoch=3", "no setting train.epoch. Did you mean 'epochs'?"),
        ("fit train.epochs=-1", "train.epochs=-1 is not valid"),
        ("fit data=frape", "frappe"),
        ("fit data=frappe", "data.root must be set"),
        ("fit towers=[afn,cnn]", "towers/cnn"),
        ("fit data.train=logs/dt=1 data.label=y", "quote"),
        ("fit data.train=absent.csv data.label=y", "data.train=absent.csv matches no files"),
        (f"fit cluster.gpus=true cluster.workers={torch.cuda.device_count() + 1}", "needs a GPU"),
        ("fit data=criteo data.root=.", "It should hold one of: train.txt;"),
        ("fit data.train=https://host/a.csv?sig=secret", "override data.train=https://host/a.csv?*** Write"),
        ("plan schema=criteo_terabyte cluster.gpus=true node.memory_gb=100", "do not fit cluster.workers=1"),
        ("retrain registry=r data.train=logs data.label=y data.date=dt", "has no files for"),
        ("models registry=r action=rollback", "is not a registry"),
        ("fit @absent", "Cannot read the overrides in absent"),
        ("predict model=m", "input must be set"),
    ],
)
def test_a_mistake_gets_one_sentence_and_leaves_nothing(tmp_path, command, sentence):
    result = afnplus(*command.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert sentence in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("shared_ray")
def test_stages_join_a_cluster_and_train_takes_the_data_as_prepared(tmp_path):
    common = f"run.dir={tmp_path}", f"cluster.address={ray.get_runtime_context().gcs_address}"
    for job, *overrides in [("prepare", "data.synthetic.rows=2000"), ("train", "towers=[dnn]", "train.epochs=1")]:
        subprocess.run([AFNPLUS, job, *common, *overrides], check=True, timeout=300)
    for job in ("combine", "evaluate"):
        result = afnplus(job, f"run.dir={tmp_path}", "towers=[dnn]")
        assert (result.returncode, result.stderr) == (0, "")
    assert "Connected to Ray cluster" in (tmp_path / "logs" / "ray.log").read_text()
    assert metrics_of(tmp_path)["dnn"]["test"]["rows"] == pytest.approx(200, abs=50)


def test_a_sweep_gives_each_job_its_own_folder(tmp_path):
    result = afnplus("prepare", "--multirun", "data.synthetic.rows=1000,2000", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("runs/*/prepared/_manifest.json"))) == 2


def test_an_error_in_a_worker_reaches_the_user_as_a_sentence(tmp_path):
    result = afnplus("fit", "data.synthetic.rows=2000", "towers=[dnn]", "train.table_learning_rate=1e38", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("afnplus: dnn: The loss is no longer finite.")
    assert len(result.stderr.splitlines()) == 1
    assert next(tmp_path.glob("runs/*/logs/ray.log")).read_text().count("Started training worker group") == 1


class WatchedJob:
    """A job in a process group of its own, as a shell starts it, with every process and socket noted."""

    def __init__(self, command, folder):
        guard = {"PYTHONPATH": str(folder / "guard"), "GUARD_LOG": str(folder / "attempts")}
        self.process = psutil.Popen(
            command,
            cwd=folder,
            env=environment(HOME=str(folder / "home"), **guard),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A test runner started in the background ignores SIGINT, and its children would too.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes, self.addresses = {self.process}, set()

    def watch(self, until=lambda: False):
        deadline = time.monotonic() + 300
        while self.process.poll() is None and not until():
            assert time.monotonic() < deadline
            with suppress(psutil.NoSuchProcess):
                self.processes |= set(self.process.children(recursive=True))
            ids = {process.pid for process in self.processes}
            sockets = (one for one in psutil.net_connections() if one.pid in ids)
            self.addresses |= {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}
            time.sleep(0.5)

    def survivors(self):
        _, alive = psutil.wait_procs(self.processes, timeout=5)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_an_interrupted_job_leaves_no_process_resumes_and_stays_private(tmp_path):
    for name in ("home", "guard"):
        (tmp_path / name).mkdir()
    (tmp_path / "guard" / "sitecustomize.py").write_text(NETWORK_GUARD)
    overrides = ["data.synthetic.rows=30000", "towers=[dnn]", "train.epochs=6", "train.patience=6", "cluster.workers=2"]

    first = WatchedJob([AFNPLUS, "fit", *overrides], tmp_path)
    first.watch(until=lambda: any(tmp_path.glob("runs/*/towers/dnn/checkpoints/state-2")))
    os.killpg(first.process.pid, signal.SIGINT)
    first.watch()
    assert first.process.communicate()[1].strip() == "afnplus: Interrupted. The same command resumes."
    assert first.process.returncode == 130
    assert first.survivors() == []

    second = WatchedJob([sys.executable, "-m", "jobs.fit", *overrides], tmp_path)
    second.watch()
    output, errors = second.process.communicate()
    [run] = (tmp_path / "runs").iterdir()
    assert (second.process.returncode, errors, second.survivors()) == (0, "", [])
    assert "SYNTHETIC" in output
    assert "Preparing" not in output
    assert "waiting" not in output
    assert len(output.splitlines()) < 40, output
    assert "RayTrainWorker" in (run / "logs" / "ray.log").read_text()
    assert metrics_of(run)["ensemble"]["test"]["auc"] > 0.8

    addresses = [ip_address(address.removeprefix("::ffff:")) for address in first.addresses | second.addresses]
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert not (tmp_path / "attempts").exists()
    assert not list((tmp_path / "home").iterdir())


def test_frappe_beats_the_published_results(public_data, tmp_path):
    result = afnplus("fit", "data=frappe", f"data.root={public_data / 'frappe'}", f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    afn, dnn, ensemble = (metrics_of(tmp_path)[name]["test"] for name in ("afn", "dnn", "ensemble"))
    assert ensemble["rows"] == 28_860
    assert ensemble["auc"] >= max(0.9865, afn["auc"], dnn["auc"])
    assert ensemble["logloss"] <= min(0.125, afn["logloss"], dnn["logloss"])
