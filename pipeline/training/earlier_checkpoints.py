"""Checkpoints of formats 1 and 2, which are torch's distributed ones. They have no checksums."""

import errno
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from upath import UPath

from pipeline.errors import Damaged, storage_failure
from pipeline.formats.matrices import Matrix


class EarlierCheckpoint:
    INDEX = ".metadata"

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        with self._reader() as reader:
            entries = reader.read_metadata().state_dict_metadata
        self.shapes = {key: one.size for key, one in entries.items() if isinstance(one, dcp.TensorStorageMetadata)}

    def load(self, state: Mapping[str, Any]) -> None:
        with self._reader() as reader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(dict(state), storage_reader=reader, no_dist=True)

    def matrix(self, key: str, columns: int) -> Matrix:
        self.load({key: (whole := torch.empty(self.shapes[key]))})
        return Matrix(len(whole), columns, [whole[:, :columns].numpy()])

    @contextmanager
    def _reader(self) -> Iterator[FsspecReader]:
        try:
            yield FsspecReader(str(self._folder), **self._folder.storage_options)
        except (Exception, dcp.CheckpointException) as error:
            # It wraps whatever was raised, a signal too.
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            is_passing = isinstance(cause, KeyboardInterrupt | MemoryError) or storage_failure(cause)
            if is_passing or getattr(cause, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):
                raise cause from None
            raise Damaged(self._folder) from error
