"""Scoring raw rows with a model."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from upath import UPath

from pipeline.errors import CellError, Damaged, UserError, remedied_by
from pipeline.features.encoder import Encoded, Encoder
from pipeline.models.embedding import LocalTables
from pipeline.models.ops.folding import folded
from pipeline.models.ops.products import wants_bf16
from pipeline.models.tower import Tower
from pipeline.readers.column_names import names_of
from pipeline.readers.frames import RawRows, labels_of, select
from pipeline.serving.folder import on_this_machine, read_tables, read_tower
from pipeline.serving.manifest import REMEDY, ModelManifest

SCORING_ROWS, ENCODING_ROWS, ENCODING_VALUES = 2**9, 2**17, 2**24
# Of a batch: some towers hold a vector for each pair of fields.
SCORING_PAIRS = 2**22


type Context = Mapping[str, Any] | None


class Model:
    """Encoders, towers and combiner, on the CPU of one process."""

    def __init__(self, folder: UPath, precision: str = "fp32") -> None:
        self._uses_bf16 = wants_bf16(precision, torch.device("cpu"), "precision")
        self.folder, self._towers = folder, dict[str, tuple[Tower, LocalTables]]()
        try:
            with remedied_by(REMEDY), on_this_machine(folder) as local:
                manifest, self.encoder = ModelManifest.of(local), Encoder.load(local / "encoders")
                schema, dtype = self.encoder.schema, torch.bfloat16 if self._uses_bf16 else torch.float32
                for name in manifest.towers:
                    tower = folded(read_tower(local, manifest, name, schema), dtype)
                    tables = read_tables(local / "towers" / name, schema.tables)
                    self._towers[name] = tower, LocalTables(schema, tower, tables)
        except (FileNotFoundError, SafetensorError) as error:
            raise Damaged(folder, f"is incomplete or damaged ({error})", REMEDY) from error
        self.combiner, self.task, self.made_from = manifest.combiner, manifest.task, manifest.made_from
        self._offsets = {name: manifest.offset(name) for name in manifest.towers}
        self._batch_rows = min(SCORING_ROWS, SCORING_PAIRS // len(schema.features) ** 2 + 16)

    @property
    def columns(self) -> list[str]:
        """The columns that `predict` needs. It ignores any others."""
        return list(self.encoder.columns)

    def predict(self, table: RawRows, context: Context = None) -> Any:
        """An array in the rows' order or, with several labels, a dict of them. All rows share the `context`."""
        outputs = self.outputs(table, context)
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def outputs(self, table: RawRows, context: Context = None) -> dict[str, NDArray[np.float64]]:
        return self.task.predictions(self.logits(table, context))

    def logits(self, table: RawRows, context: Context = None) -> NDArray[np.float64]:
        return self.combiner.logits(self.tower_logits(table, context))

    def _shared(self, table: RawRows, context: Context) -> pa.Table | None:
        if context is None:
            return None
        if not isinstance(context, Mapping):
            raise UserError(f"context is a dict of cells by column, not {type(context).__name__}.")
        given, own = (set(names_of(labels, self.encoder.columns)) for labels in (context, labels_of(table)))
        names = [name for name in self.encoder.columns if name in given]
        for name in own.intersection(names):
            raise UserError(f"Column {name!r} is both in the rows and in the context.")
        return select([context], names)

    def tower_logits(self, table: RawRows, context: Context = None) -> dict[str, NDArray]:
        shared = self._shared(table, context)
        features = select(
            table, [name for name in self.encoder.columns if not (shared and name in shared.column_names)]
        )
        shape = (len(features), len(self.task)) if len(self.task) > 1 else len(features)
        logits = {name: np.empty(shape, np.float32) for name in self._towers}
        # Encoding is fastest on many rows at once, and the towers on as many as stay in cache.
        step = min(ENCODING_ROWS, ENCODING_VALUES // (self.encoder.schema.value_count + 1))
        for start in range(0, features.num_rows, step):
            try:
                encoded = self.encoder.encode(
                    self.encoder.read(features.slice(start, min(step, len(features) - start)), shared)
                )
            except CellError as error:
                error.row += start
                raise
            self._score(encoded, {name: own[start : start + step] for name, own in logits.items()})
        for name in (name for name, values in logits.items() if not np.isfinite(values).all()):
            raise Damaged(self.folder / "towers" / name, "gives scores that are no numbers, and may be damaged", REMEDY)
        return {name: self.task.scores(outputs, self._offsets[name]) for name, outputs in logits.items()}

    def _score(self, encoded: Encoded, logits: Mapping[str, NDArray]) -> None:
        with torch.inference_mode():
            batches = list(self._batches(encoded))
            for name, (tower, tables) in self._towers.items():
                for rows, batch in batches:
                    inputs = tables(*batch)
                    with torch.autocast("cpu", torch.bfloat16) if self._uses_bf16 else nullcontext():
                        logits[name][rows] = tower(*inputs).float().numpy()

    def _batches(self, encoded: Encoded) -> Iterator[tuple[slice, tuple]]:
        ids, numbers = np.ascontiguousarray(encoded.ids.T), encoded.values.T
        lists = [(items, lengths, np.append(0, lengths.cumsum())) for items, lengths in encoded.lists]
        for start in range(0, len(ids), self._batch_rows):
            rows = slice(start, stop := min(start + self._batch_rows, len(ids)))
            items = [torch.from_numpy(own[ends[start] : ends[stop]]) for own, _, ends in lists]
            lengths = [torch.tensor(own[rows]) for _, own, _ in lists]
            yield rows, (torch.from_numpy(ids[rows]), items, lengths, torch.from_numpy(numbers[rows]))


@lru_cache(maxsize=1)
def cached_model(folder: UPath, version: str, precision: str = "fp32") -> Model:
    """Once per process, for as long as `version` says that the folder is unchanged."""
    return Model(folder, precision)
