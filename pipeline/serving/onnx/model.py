"""The whole graph of a model's folder, and the description that goes beside it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from upath import UPath

from pipeline.errors import UserError, did_you_mean
from pipeline.features.encoder import Encoder
from pipeline.features.inputs import KEY, Input, Inputs, Uses
from pipeline.formats.document import Document
from pipeline.serving.folder import read_tables, read_tower
from pipeline.serving.manifest import PROBABILITY, ModelManifest
from pipeline.serving.onnx.columns import Columns
from pipeline.serving.onnx.encoding import encode
from pipeline.serving.onnx.graph import Graph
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
        self.inputs, self.outputs = _inputs(folder, encoder, as_keys), [PROBABILITY]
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
            name: TowerGraph(name, read_tower(folder / "towers" / name, settings, encoder.schema), encoder.schema)
            for name, settings in self._manifest.towers.items()
        }

    def write(self, output: Path, kind: TableType) -> None:
        g, schema, combiner = Graph(), self.encoder.schema, self._manifest.combiner
        given = {
            port.column: (g.input(name, port.type, port.shape), self.inputs[port.column])
            for name, port in self.ports.items()
        }
        encoded = encode(g, self.encoder, Columns(g, given, self.encoder.cell_format, self.folder / "encoders"))
        with tables_in(output, g, kind) as tables:
            logits = []
            for name, tower in self._towers.items():
                weights = (table.numpy() for table in read_tables(self.folder / "towers" / name, schema.tables))
                logits.append(tower.add_to(g, encoded, tables, dict(zip(schema.tables, weights, strict=True))))
            factors = np.array([combiner.weights[name] for name in self._towers])
            blended = g.MatMul(factors, g.cast(g.stack(logits), np.float64))
            bias = combiner.bias + factors.sum() * self._manifest.logit_offset
            g.output(PROBABILITY, g.Sigmoid(g.Add(blended, bias)))
        (output / GRAPH_FILE).write_bytes(g.model.SerializeToString())


def _inputs(folder: UPath, encoder: Encoder, as_keys: Collection[str]) -> dict[str, Input]:
    uses, stored = Uses.of(encoder), Inputs.of(folder / "encoders")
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
