"""Starting a tower from a stored one: its weights, and the optimizers' state that is kept beside them.

This module needs torch alone, so that a driver without TorchRec can store that state.
"""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load as from_bytes
from safetensors.torch import save as to_bytes
from torch import Tensor
from upath import UPath

from pipeline.dataset.manifest import WarmStart
from pipeline.models.schema import Table
from pipeline.storage import locate, make_folder, open_ranges
from pipeline.training import checkpoints

if TYPE_CHECKING:
    from pipeline.training.engine import Engine

CHUNK_ROWS = 2**20


def store_optimizers(state: UPath, dims: Mapping[Table, int], folder: UPath) -> None:
    """From a checkpoint, which holds a pickle and suits one sharding's keys, to plain files."""
    make_folder(folder)
    shapes = checkpoints.shapes(state)

    def read(keys: list[str]) -> dict[str, Tensor]:
        tensors = {key: torch.empty(shapes[key]) for key in keys}
        checkpoints.load(tensors, state)
        return tensors

    (folder / "adam.safetensors").write_bytes(to_bytes(read([key for key in shapes if key.startswith("adam.")])))
    for table, dim in dims.items():
        [sums] = read([key for key in shapes if key.endswith(f".{table.name}.momentum1")]).values()
        (folder / f"table-{table.number}.safetensors").write_bytes(to_bytes({"sums": sums[:, :dim].contiguous()}))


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
        for start, rows in _read_rows(path, first_row, first_row + len(shard.tensor)):
            stored = torch.from_numpy(rows[:, first_column : first_column + shard.tensor.shape[1]] * np.float32(scale))
            shard.tensor[start - first_row :][: len(stored), : stored.shape[1]] = stored


def _read_rows(path: UPath, first: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Only these rows of the file's one matrix, as far as it goes: in chunks, each with its first row's number."""
    with open_ranges(path) as stream:
        header = stream.read(int.from_bytes(stream.read(8), "little"))
        [(rows, dim)] = (entry["shape"] for entry in json.loads(header).values())
        stream.seek(8 + len(header) + 4 * dim * min(first, rows))
        for start in range(first, min(rows, stop), CHUNK_ROWS):
            count = min(CHUNK_ROWS, min(rows, stop) - start)
            yield start, np.frombuffer(stream.read(4 * dim * count), np.float32).reshape(count, dim)
