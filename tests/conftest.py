import os
from pathlib import Path
from unittest.mock import patch

import pytest

from pipeline.runtime.embedded import embedded_ray
from tests.s3_server import S3Server
from tests.servers import program
from tests.support import SMALL_RUN, run_stage
from tests.training.harness import run_loop, worker_group


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes: one has the shared Ray and the gloo workers, and the other starts jobs and servers."""
    for item in items:
        is_shared = {"shared_ray", "one_worker", "two_workers"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("shared" if is_shared else "apart"))


@pytest.fixture(scope="session")
def shared_ray():
    with embedded_ray():
        yield


@pytest.fixture(scope="session")
def fitted(shared_ray, tmp_path_factory):
    """One finished run on the built-in log, which tests read and never change."""
    return run_stage("fit", tmp_path_factory.mktemp("fitted"), *SMALL_RUN)


@pytest.fixture(scope="session")
def one_worker(tmp_path_factory):
    with worker_group(1, tmp_path_factory.mktemp("group")) as run:
        yield run


@pytest.fixture(scope="module")
def standing_worker(shared_ray, one_worker):
    """Runs the training loop in a worker that is already up. For tests of what surrounds Ray Train, and not of it."""

    def fit(group, *_):
        for training in (job for index, job in enumerate(group.jobs) if group.take(index)):
            one_worker(run_loop, training.recipe, group.prepared, training.stage.folder)
            training.finish()

    with patch("pipeline.runtime.trainers._fit", fit), patch("pipeline.runtime.trainers.start_early"):
        yield


@pytest.fixture(scope="module")
def undrawn():
    """Reports without their charts, which take longer than a small model's training."""
    with patch("pipeline.report.charts.svg", lambda *_: ""):
        yield


def shared_folder(variable, name):
    folder = Path(os.environ.get(variable, Path(__file__).parents[2] / "shared" / name))
    return folder if folder.is_dir() else pytest.skip(f"needs {folder}; {variable} names another folder")


@pytest.fixture(scope="session")
def public_data():
    return shared_folder("AFNPLUS_DATA", "data")


@pytest.fixture(scope="session")
def kuberay_crds():
    return shared_folder("AFNPLUS_CRDS", "kuberay-crds")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(program("weed"), tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def s3(s3_server):
    """The environment variables that reach an S3 server with one bucket."""
    return s3_server.environment()
