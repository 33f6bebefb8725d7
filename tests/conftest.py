import os
import shutil
from pathlib import Path

import pytest

from pipeline.stages.cluster import embedded_ray
from tests.s3_server import s3_server
from tests.support import SMALL_RUN, run_stage


@pytest.fixture(scope="session")
def shared_ray():
    with embedded_ray():
        yield


@pytest.fixture(scope="session")
def fitted(shared_ray, tmp_path_factory):
    """One finished run on the built-in log, which tests read and never change."""
    return run_stage("fit", tmp_path_factory.mktemp("fitted"), *SMALL_RUN)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("AFNPLUS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the public data sets in {folder}; AFNPLUS_DATA names another folder")
    return folder


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The environment variables that reach an S3 server with one bucket."""
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; .ci/run installs it from conda-forge")
    with s3_server(weed, tmp_path_factory.mktemp("s3")) as environment:
        yield environment
