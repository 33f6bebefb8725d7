"""The `model/` folder: writing one, and scoring raw rows with it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from upath import UPath

from pipeline.combiner import Combiner
from pipeline.data.encoders import Encoder
from pipeline.errors import UserError, did_you_mean
from pipeline.metrics import sigmoid
from pipeline.models.tower import Tower, build_tower, field_values
from pipeline.storage import check_format, read_json, write_json

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SCORING_ROWS = 4096


def read_manifest(folder: UPath) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model" / MANIFEST).is_file() else ""
        raise UserError(f"{folder} is not an exported model: it has no {MANIFEST}.{hint}")
    manifest = read_json(path)
    check_format(manifest, FORMAT_VERSION, path)
    return manifest


def write_tower(folder: UPath, name: str, tower: Tower, tables: Iterable[Tensor]) -> None:
    """Holds one field's table at a time."""
    target = folder / "towers" / name
    target.mkdir(parents=True, exist_ok=True)
    (target / "weights.safetensors").write_bytes(save(tower.state_dict()))
    for index, table in enumerate(tables):
        (target / f"table-{index}.safetensors").write_bytes(save({"weight": table.contiguous()}))


def write_manifest(folder: UPath, towers: Mapping[str, Any], combiner: Combiner, **about: Any) -> None:
    manifest = {"format_version": FORMAT_VERSION, "towers": towers, "combiner": asdict(combiner), **about}
    write_json(folder / MANIFEST, manifest)


class Model:
    """Encoders, towers and combiner, on the CPU of one process."""

    def __init__(self, folder: UPath) -> None:
        manifest = read_manifest(folder)
        self.combiner = Combiner(**manifest["combiner"])
        try:
            self.encoder = Encoder.load(folder / "encoders")
            # Each tower's tables are stacked, so that a batch is one look-up.
            self._offsets = np.cumsum([0, *(len(field.counts) for field in self.encoder.fields)])
            self._towers = {
                name: self._load_tower(folder / "towers" / name, settings)
                for name, settings in manifest["towers"].items()
            }
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(f"The model in {folder} is incomplete or damaged: {error}") from error

    @property
    def columns(self) -> list[str]:
        """The columns that `predict` needs. It ignores any others."""
        return self.encoder.columns

    def predict(self, table: "pa.Table | pd.DataFrame") -> NDArray[np.float64]:
        """Click probabilities for raw rows, in their order."""
        features = self._select(table)
        probabilities = np.empty(features.num_rows)
        # Encoding is fastest on many rows at once, and the towers on as many as stay in cache.
        for start in range(0, features.num_rows, 32 * SCORING_ROWS):
            ids, values = self.encoder.encode(features.slice(start, 32 * SCORING_ROWS))
            logits = {name: self._logits(*tower, ids, values) for name, tower in self._towers.items()}
            probabilities[start : start + len(ids)] = sigmoid(self.combiner.logits(logits))
        return probabilities

    @torch.inference_mode()
    def _logits(self, tower: Tower, table: Tensor, ids: NDArray, values: NDArray) -> NDArray:
        rows = torch.from_numpy(ids + self._offsets[:-1]).split(SCORING_ROWS)
        scales = field_values(torch.from_numpy(values), ids.shape[1]).split(SCORING_ROWS)
        batches = zip(rows, scales, strict=True)
        return torch.cat([tower(torch.embedding(table, row), scale) for row, scale in batches]).numpy()

    def _select(self, table: "pa.Table | pd.DataFrame") -> pa.Table:
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        if not is_arrow and not hasattr(table, "iloc"):
            raise UserError(f"predict takes an Arrow table or a pandas frame, not {type(table).__name__}.")
        labels = table.column_names if is_arrow else list(table.columns)
        names = [str(label).strip() for label in labels]
        columns = {}
        for name in self.columns:
            if name not in names:
                raise UserError(f"The rows have no column {name!r}.{did_you_mean(name, names)}")
            if names.count(name) > 1:
                raise UserError(f"The rows have {names.count(name)} columns named {name!r}.")
            column = table[labels[names.index(name)]]
            # An object column may mix numbers and text, which Arrow refuses; as text they mean the same.
            is_object = not is_arrow and column.dtype == object
            columns[name] = column.map(_text_or_bytes, na_action="ignore") if is_object else column
        return pa.table(columns)

    def _load_tower(self, folder: UPath, settings: Mapping[str, Any]) -> tuple[Tower, Tensor]:
        with torch.random.fork_rng(devices=[]):
            tower = build_tower(settings, len(self.columns))
        tower.load_state_dict(load((folder / "weights.safetensors").read_bytes()))
        stacked = torch.empty(self._offsets[-1], tower.embedding_dim)
        for index, rows in enumerate(stacked.split(np.diff(self._offsets).tolist())):
            rows.copy_(load((folder / f"table-{index}.safetensors").read_bytes())["weight"])
        return tower.eval(), stacked


def _text_or_bytes(value: object) -> str | bytes:
    return value if isinstance(value, bytes) else str(value)
