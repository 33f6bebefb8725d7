import pytest

from pipeline.storage import locate
from tests.training.harness import worker_group


@pytest.fixture(scope="package")
def two_workers(tmp_path_factory):
    with worker_group(2, tmp_path_factory.mktemp("group")) as run:
        yield run


@pytest.fixture
def folder(tmp_path):
    return locate(str(tmp_path))
