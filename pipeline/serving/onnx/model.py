"""The whole graph of a model's folder, and the description that goes beside it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.errors import UserError, did_you_mean
from pipeline.features.encoder import Encoder
from pipeline.features.inputs import KEY, TEXTS, Input, Inputs, Uses, read_texts
from pipeline.formats.document import Document
from pipeline.readers.values import INTEGER_LIMIT
from pipeline.serving.folder import read_tables, read_tower
from pipeline.serving.manifest import ModelManifest
from pipeline.serving.onnx.columns import Columns
from pipeline.serving.onnx.encoding import encode
from pipeline.serving.onnx.graph import Graph, Value
from pipeline.serving.onnx.tables import tables_in
from pipeline.serving.onnx.towers import TowerGraph
from pipeline.settings.export import TableType

GRAPH_FILE, DESCRIPTION_FILE = "model.onnx", "model.json"


@dataclass(frozen=True)
class Port:
    """An input of the graph."""

    column: str
    type: str
    shape: list[int | str]
    takes: str


class Description(Document):
    FORMAT = "onnx"
    # Of the model and the settings.
    fingerprint: str
    inputs: dict[str, Port]
    outputs: list[str]
    tables: TableType
    # Of each file.
    sizes: dict[str, int]
    check: dict[str, Any]


class ModelGraph:
    def __init__(self, folder: UPath, encoder: Encoder, as_keys: Collection[str]) -> None:
        """`folder` is the model's, on this machine."""
        self.folder, self.encoder, self._manifest = folder, encoder, ModelManifest.of(folder)
        self._stored = Inputs.of(folder / "encoders")
        self.inputs, self.outputs = _inputs(self._stored, encoder, as_keys), self._manifest.task.outputs
        lengths, form = {feature.column: feature.length for feature in encoder.schema.features}, encoder.cell_format
        self.ports: dict[str, Port] = {}
        for place, (column, given) in enumerate(self.inputs.items()):
            items: list[Any] = (
                [f"items{place}"] if form.has_items(column) else list(filter(None, [lengths.get(column)]))
            )
            # An input and an output cannot share a name.
            name = f"{column}_input" if column in self.outputs else column
            self.ports[name] = Port(column, given.type, ["rows", *items], given.takes)
        self._towers = {
            name: TowerGraph(name, read_tower(folder, self._manifest, name, encoder.schema), encoder.schema)
            for name in self._manifest.towers
        }

    def texts(self, column: str) -> pa.Table:
        """Of the ids that it may hold, also those that training saw only in a shared or intersected column."""
        encoders, form = self.folder / "encoders", self.encoder.cell_format
        if self.inputs[column].takes != "value" or not (stored := self._stored):
            return TEXTS.empty_table()
        related = {*form.sharing(column), *(name for pair in form.intersections if column in pair for name in pair)}
        parts = [read_texts(encoders, stored.columns[name]) for name in sorted(related & stored.columns.keys())]
        if self.inputs[column].type == "string" and any(
            stored.columns[name].type != "string" for name in related & stored.columns.keys()
        ):
            keys = np.concatenate([np.empty(0, np.int64), *Uses.of(self.encoder)[column].known_keys])
            keys = keys[(keys > -INTEGER_LIMIT) & (keys < INTEGER_LIMIT)]
            parts.append(pa.table([pa.array(keys), keys], TEXTS.names).cast(TEXTS))
        return pa.concat_tables(parts)

    def write(self, output: Path, kind: TableType) -> None:
        g, schema = Graph(), self.encoder.schema
        given = {
            port.column: (g.input(name, port.type, port.shape), self.inputs[port.column])
            for name, port in self.ports.items()
        }
        encoded = encode(g, self.encoder, Columns(g, given, self.encoder.cell_format, self.texts))
        with tables_in(output, g, kind) as tables:
            logits = []
            for name, tower in self._towers.items():
                weights = (table.numpy() for table in read_tables(self.folder / "towers" / name, schema.tables))
                logits.append(tower.add_to(g, encoded, tables, dict(zip(schema.tables, weights, strict=True))))
            self._blend(g, logits)
        (output / GRAPH_FILE).write_bytes(g.model.SerializeToString())

    def _blend(self, g: Graph, towers: list[Value]) -> None:
        manifest, count = self._manifest, len(self.outputs)
        outputs = g.cast(g.Transpose(g.Concat(*towers, axis=1)) if count > 1 else g.stack(towers), np.float64)
        for place, (name, label) in enumerate(zip(self.outputs, manifest.labels, strict=True)):
            weights, bias = manifest.combiner.of_label(place)
            factors = np.zeros((len(towers), count))
            factors[:, place] = [label.scale * weights[tower] for tower in self._towers]
            bias += sum(weight * np.ravel(manifest.offset(tower))[place] for tower, weight in weights.items())
            scores = g.Add(g.MatMul(factors.ravel(), outputs), bias)
            scores = g.Sigmoid(scores) if label.objective == "binary" else scores
            g.output(name, scores if label.floor is None else g.Max(scores, float(label.floor)))


def _inputs(stored: Inputs | None, encoder: Encoder, as_keys: Collection[str]) -> dict[str, Input]:
    uses = Uses.of(encoder)
    inputs = {name: stored.columns[name] if stored else uses[name].without_texts for name in encoder.columns}
    with_ids = [name for name in inputs if "id" in uses[name].readings]
    for name in as_keys:
        if name not in with_ids:
            raise UserError(f"onnx.keys names {name!r}, which is no column of ids.{did_you_mean(name, with_ids)}")
        inputs[name] = KEY
    # Ids that training never saw can be compared as text or as keys, but not as one of each.
    for _ in encoder.cell_format.intersections:
        for pair in encoder.cell_format.intersections:
            if pair[0] in inputs and pair[1] in inputs and len({inputs[name].type for name in pair}) > 1:
                inputs |= {name: KEY for name in pair if inputs[name].type == "string"}
    return inputs
