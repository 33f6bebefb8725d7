"""Starting a tower from a stored one: its weights, and the optimizers' state that is kept beside them.

This module needs torch alone, so that a driver without TorchRec can store that state.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load as from_bytes
from safetensors.torch import save as to_bytes
from upath import UPath

from pipeline.dataset.manifest import WarmStart
from pipeline.formats.matrices import read_rows, write_matrix
from pipeline.models.schema import Table
from pipeline.storage import locate, make_folder
from pipeline.training import checkpoints

if TYPE_CHECKING:
    from pipeline.training.engine import Engine


def store_optimizers(state: UPath, dims: Mapping[Table, int], folder: UPath) -> None:
    """From a checkpoint, whose keys suit one sharding, to plain files."""
    checkpoint = checkpoints.open_checkpoint(state)
    adam = {key: torch.empty(shape) for key, shape in checkpoint.shapes.items() if key.startswith("adam.")}
    checkpoint.load(adam)
    make_folder(folder)
    (folder / "adam.safetensors").write_bytes(to_bytes(adam))
    for table, dim in dims.items():
        [key] = (key for key in checkpoint.shapes if key.endswith(f".{table.name}.momentum1"))
        write_matrix(folder / f"table-{table.number}.safetensors", "sums", checkpoint.matrix(key, dim))


@torch.no_grad()
def load(engine: Engine, start: WarmStart, tower: str, batch_rows: float) -> None:
    """Rows past the stored table's end keep their initial weights."""
    version, state = locate(start.version), engine.state()
    weights, optimizers = version / "model" / "towers" / tower, version / "optimizers" / tower
    engine.tower.load_state_dict(from_bytes((weights / "weights.safetensors").read_bytes()))
    adam = from_bytes((optimizers / "adam.safetensors").read_bytes())
    for name, moments in state["adam"].items():
        for key, tensor in moments.items():
            tensor.copy_(adam[f"adam.{name}.{key}"])
    # Sums that only grew would in time stop the tables from learning. They are of gradients of a batch's mean loss.
    scale = start.decay * ((start.batch_rows or batch_rows) / batch_rows) ** 2
    for table, live, sums in engine.tables():
        if live.local_shards():
            _fill(live, weights / f"table-{table.number}.safetensors", 1.0)
            _fill(sums, optimizers / f"table-{table.number}.safetensors", scale)


def _fill(table: Any, path: UPath, scale: float) -> None:
    for shard in table.local_shards():
        first_row, first_column = shard.metadata.shard_offsets
        for start, rows in read_rows(path, first_row, first_row + len(shard.tensor)):
            stored = torch.from_numpy(rows[:, first_column : first_column + shard.tensor.shape[1]] * np.float32(scale))
            shard.tensor[start - first_row :][: len(stored), : stored.shape[1]] = stored
