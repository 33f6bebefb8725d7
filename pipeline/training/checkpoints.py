"""Sharded checkpoints. Each worker writes its own shards, and any number of workers can read them.

This module needs torch alone, so that a driver without TorchRec can export a model.
"""

import warnings
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from upath import UPath

from pipeline.models.tower import Tower

# Table values. Each load reads the whole checkpoint's index again.
READ_TOGETHER = 2**24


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
    """In the fields' order, and without the columns that pad them. It holds one large table, or a few small ones."""
    stored = {key: shape for key, shape in shapes(folder).items() if key.startswith("tables.")}
    field_shapes = [stored[f"tables.{table_key(field)}"] for field in range(len(stored))]
    totals = list(accumulate(shape.numel() for shape in field_shapes))
    for _, fields in groupby(range(len(stored)), lambda field: totals[field] // READ_TOGETHER):
        tables = {field: torch.empty(field_shapes[field]) for field in fields}
        load({"tables": {table_key(field): table for field, table in tables.items()}}, folder)
        yield from (table[:, : tower.table_dim(field)] for field, table in tables.items())
