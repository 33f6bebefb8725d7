"""A folder's storage as Ray takes it. Ray Train's controller imports this, and must not have to import torch."""

from pyarrow.fs import FSSpecHandler, PyFileSystem
from upath import UPath

from pipeline.storage import OBJECT_STORES


class _Storage(FSSpecHandler):
    def __init__(self, folder: UPath) -> None:
        super().__init__(folder.fs)
        self._has_folders = folder.protocol not in OBJECT_STORES

    def create_dir(self, path: str, recursive: bool) -> None:
        """Credentials for one prefix may not ask after the bucket."""
        if self._has_folders:
            super().create_dir(path, recursive)


def arrow_filesystem(folder: UPath) -> PyFileSystem:
    return PyFileSystem(_Storage(folder))
