"""A tower in a graph, as torch exports it, behind the look-ups in its tables."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxscript
import torch
from numpy.typing import NDArray
from onnx.compose import add_prefix_graph
from torch import Tensor, nn
from torch.export import Dim

from pipeline.errors import UserError
from pipeline.models.embedding import FeatureEmbedding
from pipeline.models.schema import Schema, Table
from pipeline.models.tower import Tower
from pipeline.serving.onnx.encoding import EncodedValues
from pipeline.serving.onnx.graph import OPSET, PREFIX, Graph, Value
from pipeline.serving.onnx.tables import Tables

# Of the batch that is traced. Sizes of 0 and 1, and equal ones, would be taken for fixed.
TRACED_ROWS = 5
# Its annotations leave out the Python values that it takes.
op: Any = onnxscript.opset20


def _owners(counts: Any, output_size: Any = None) -> Any:
    """The exporter's own takes no `output_size`."""
    places = op.Range(0, op.ReduceMax(op.Concat(counts, [1], axis=0), keepdims=0), 1)
    return op.Gather(op.NonZero(op.Less(places, op.Unsqueeze(counts, [1]))), 0)


def _index_add(target: Any, dim: int, index: Any, source: Any) -> Any:
    """The exporter's own is a ScatterND, in which ONNX Runtime's threads may add to one row at once."""
    others = [axis for axis in range(len(target.shape)) if axis != dim]
    indices = op.Expand(op.Unsqueeze(index, others), op.Shape(source))
    return op.ScatterElements(target, indices, source, axis=dim, reduction="add")


def _squeeze(tensor: Any, dim: int) -> Any:
    """In torch, but not in ONNX, a longer axis stays."""
    return op.Squeeze(tensor, [dim]) if tensor.shape[dim] == 1 else op.Identity(tensor)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.squeeze.dim: _squeeze,
    torch.ops.aten.repeat_interleave.Tensor: _owners,
    torch.ops.aten.index_add.default: _index_add,
}


class TowerGraph:
    def __init__(self, name: str, tower: Tower, schema: Schema) -> None:
        self._name, self._schema, self._module = name, schema, _Embedded(tower, schema).eval()
        self._widths = tower.table_dims(schema)
        try:
            with _quietly():
                self._proto = self._trace()
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"torch.onnx.export refuses the tower {name}: {cause}") from error

    def add_to(self, g: Graph, encoded: EncodedValues, tables: Tables, weights: Mapping[Table, NDArray]) -> Value:
        """Gives its outputs."""
        schema, embedding, inputs = self._schema, self._module.embedding, {"values": encoded.values}
        if pooled := [schema.features[field].table for field in schema.pooled]:
            stacked = list(dict.fromkeys(pooled))
            starts = dict(zip(stacked, np.cumsum([0, *(table.rows for table in stacked)]), strict=False))
            ids = g.Add(self._ids(g, encoded, schema.pooled), [starts[table] for table in pooled])
            inputs["pooled"] = tables.look_up(tables.add([weights[one][:, : embedding.dim] for one in stacked]), ids)
        else:
            inputs["pooled"] = g.ConstantOfShape(g.Concat(g.Shape(encoded.values, end=1), [0, embedding.dim], axis=0))
        whole = {field: schema.features[field].table for field in embedding.whole_fields}
        stored = {table: tables.add([weights[table]]) for table in dict.fromkeys(whole.values())}
        for field, table in whole.items():
            ids = encoded.lists[field][0] if field in encoded.lists else self._ids(g, encoded, field)
            inputs[f"whole{field}"] = tables.look_up(stored[table], ids)
        inputs |= {f"lengths{field}": lengths for field, (_, lengths) in encoded.lists.items()}
        own = add_prefix_graph(self._proto, prefix := f"{PREFIX}{self._name}/")
        for given in own.input:
            g.name(inputs[given.name.removeprefix(prefix)], given.name)
        g.proto.node.extend(own.node)
        g.proto.initializer.extend(own.initializer)
        return Value(own.output[0].name)

    def _ids(self, g: Graph, encoded: EncodedValues, fields: int | list[int]) -> Value:
        singles = self._schema.singles
        assert encoded.ids
        return encoded.ids if fields == singles else g.Gather(encoded.ids, np.searchsorted(singles, fields), axis=1)

    def _trace(self) -> onnx.GraphProto:
        schema, embedding, rows = self._schema, self._module.embedding, {0: Dim.DYNAMIC}
        lengths = [torch.full([TRACED_ROWS], 2 + place) for place in range(len(schema.lists))]
        counts = {field: int(own.sum()) for field, own in zip(schema.lists, lengths, strict=True)}
        whole = [
            torch.zeros(counts.get(field, TRACED_ROWS), self._widths[schema.features[field].table])
            for field in embedding.whole_fields
        ]
        pooled = torch.zeros(TRACED_ROWS, len(schema.pooled), embedding.dim)
        names = [*(f"whole{field}" for field in embedding.whole_fields), *(f"lengths{field}" for field in schema.lists)]
        program = torch.onnx.export(
            self._module,
            (pooled, torch.ones(TRACED_ROWS, schema.value_count), whole, lengths),
            input_names=["pooled", "values", *names],
            output_names=["logit"],
            dynamic_shapes=(rows, rows, [rows] * len(whole), [rows] * len(lengths)),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
        assert program
        for node in (graph := program.model_proto.graph).node:
            # The traceback of each, with this machine's paths.
            node.ClearField("metadata_props")
        return graph


class _Embedded(nn.Module):
    def __init__(self, tower: Tower, schema: Schema) -> None:
        super().__init__()
        self.tower, self.embedding = tower, FeatureEmbedding(schema, tower)

    def forward(self, pooled: Tensor, values: Tensor, whole: Sequence[Tensor], lengths: Sequence[Tensor]) -> Tensor:
        by_field = dict(zip(self.embedding.whole_fields, whole, strict=True))
        return self.tower(*self.embedding(pooled, by_field, lengths, values))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about torch, and nothing that a user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
