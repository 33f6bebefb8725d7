"""What one split's rows hold of each table row: how often it occurs, which its L2 is divided by, and if it is new."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load
from torch import Tensor
from upath import UPath

from pipeline.dataset.manifest import NEW_ROWS
from pipeline.features.encoder import DESCRIPTION, StoredEncoder
from pipeline.features.fields import UNSEEN_ROW
from pipeline.models.schema import Schema
from pipeline.training.recipe import Recipe


class TableRows:
    """Of every table, so that any worker can look up any id."""

    def __init__(
        self, schema: Schema, log_counts: Sequence[NDArray[np.float16]], new: Mapping[int, NDArray] | None = None
    ) -> None:
        self._schema, self._logs, self.new = schema, np.concatenate(log_counts), new or {}
        starts = dict(zip(schema.tables, np.cumsum([0, *map(len, log_counts)]), strict=False))
        self._starts = np.array([starts[feature.table] for feature in schema.features])

    def shares(self, ids: NDArray[np.int32], fields: int | list[int]) -> Tensor:
        """Of its table row's L2, for each occurrence of an id. `fields` are those of the last dimension."""
        return torch.from_numpy(self._logs.take(ids + self._starts[fields])).float().neg_().exp_()

    @classmethod
    def load(cls, folder: UPath, recipe: Recipe) -> TableRows:
        """Holds one field's encoder at a time."""
        encoders, logs = folder / recipe.prepared.encoders(recipe.split), []
        stored = StoredEncoder.read(encoders / DESCRIPTION)
        for table, fields in recipe.schema.tables.items():
            counts = stored.load_field(encoders, table.number).counts.astype(np.float32)
            counts = np.pad(counts, (0, table.rows - len(counts)))
            for feature in map(recipe.schema.features.__getitem__, fields):
                if feature.has_unseen_row and feature.kind == "id":
                    counts[UNSEEN_ROW] += recipe.train.unseen_rate * recipe.counted_rows
            logs.append(np.log(counts.clip(min=1)).astype(np.float16))
        new = load((folder / NEW_ROWS).read_bytes()) if NEW_ROWS in recipe.prepared.files else {}
        own = {int(key.split("/")[1]): rows for key, rows in new.items() if key.startswith(f"{recipe.split}/")}
        return cls(recipe.schema, logs, own)
