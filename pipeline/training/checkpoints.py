"""Sharded checkpoints. Each worker writes its own shards, and any number of workers can read them.

This module needs torch alone, so that a driver without TorchRec can export a model.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from upath import UPath

from pipeline.models.tower import Tower


def table_name(field: int) -> str:
    """Column names can hold anything, so tables go by position."""
    return f"field{field}"


def table_key(field: int) -> str:
    return f"embedding_bags.{table_name(field)}.weight"


def save(state: dict[str, Any], folder: UPath) -> None:
    dcp.save(state, storage_writer=FsspecWriter(str(folder), sync_files=False, **folder.storage_options))


def load(state: dict[str, Any], folder: UPath) -> None:
    """Fills the tensors of `state` in place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(
            state, storage_reader=FsspecReader(str(folder), **folder.storage_options), no_dist=not dist.is_initialized()
        )


def shapes(folder: UPath) -> dict[str, torch.Size]:
    """Of each tensor, by its keys joined with dots."""
    entries = FsspecReader(str(folder), **folder.storage_options).read_metadata().state_dict_metadata
    return {key: entry.size for key, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}


def read_tower(folder: UPath, tower: Tower) -> None:
    load({"tower": tower.state_dict()}, folder)


def read_tables(folder: UPath, tower: Tower) -> Iterator[Tensor]:
    """One at a time, in the fields' order, and without the columns that pad them."""
    stored = {key: shape for key, shape in shapes(folder).items() if key.startswith("tables.")}
    for field in range(len(stored)):
        table = torch.empty(stored[f"tables.{table_key(field)}"])
        load({"tables": {table_key(field): table}}, folder)
        yield table[:, : tower.table_dim(field)]
