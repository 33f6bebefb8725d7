"""An encoder's fields in a graph. `features` defines what each must compute."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.features.encoder import Encoder
from pipeline.features.fields import (
    CLOCK,
    MISSING_ROW,
    SQUASH_BOUND,
    UNSEEN_ROW,
    Bucketed,
    Categorical,
    Field,
    Hashed,
    Numeric,
)
from pipeline.features.past_rates import PastRate
from pipeline.features.vectors import VECTOR_BOUND, Vector
from pipeline.readers.times import DAY, HOUR
from pipeline.readers.values import MISSING_KEY
from pipeline.serving.onnx.columns import Columns, scrambled
from pipeline.serving.onnx.graph import Graph, Value


class EncodedValues(NamedTuple):
    # By list field: its items' table rows, and how many items each row has.
    lists: dict[int, tuple[Value, Value]]
    # [rows, singles]: table rows, if there are such fields.
    ids: Value | None
    # [rows, the schema's values]
    values: Value


class _Matrix:
    """Rows of a matrix, which come a few at a time and in any order."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._alone, self._blocks = graph, dict[int, Value](), list[tuple[Sequence[int], Value]]()

    def add(self, place: int, row: Value) -> None:
        self._alone[place] = row

    def add_block(self, places: Sequence[int], rows: Value) -> None:
        self._blocks.append((places, rows))

    def transposed(self) -> Value | None:
        g, alone = self._graph, self._alone
        blocks = [(list(alone), g.stack(list(alone.values()))), *self._blocks] if alone else self._blocks
        if not blocks:
            return None
        order = np.argsort([place for places, _ in blocks for place in places])
        matrix = g.Concat(*(rows for _, rows in blocks), axis=0) if len(blocks) > 1 else blocks[0][1]
        return g.Transpose(matrix if (np.diff(order) > 0).all() else g.Gather(matrix, order))


def encode(g: Graph, encoder: Encoder, columns: Columns) -> EncodedValues:
    places, lists, ids, values = encoder.schema.value_places, {}, _Matrix(g), _Matrix(g)
    rows = g.Shape(columns.raw(encoder.columns[0]), end=1)
    for index, field in enumerate(encoder.fields):
        if isinstance(field, Categorical | Hashed):
            found, is_item = _id_rows(g, field, columns)
            if is_item:
                lists[index] = g.Compress(found, g.Reshape(is_item, [-1])), g.count(is_item)
            else:
                ids.add(index, found)
        elif isinstance(field, PastRate):
            scales, no_past = (field.scaled(one).astype(np.float32) for one in (field.amounts, np.zeros((1, 2))))
            values.add(places[index].start, g.look_up(columns.keys(field.column).keys, field.keys, scales, no_past[0]))
            ids.add(index, g.Expand(0, rows))
        elif isinstance(field, Vector):
            found, scaled = _vector(g, field, columns.raw(field.column))
            ids.add(index, found)
            values.add_block(range(places[index].start, places[index].stop), g.Transpose(scaled))
    # Each kind of number takes many nodes, which its fields share.
    if numeric := _of_kind(encoder, Numeric):
        found, ranks = _ranks(g, list(numeric.values()), _numbers(g, numeric, columns))
        ids.add_block(list(numeric), found)
        values.add_block([places[index].start for index in numeric], ranks)
    if bucketed := _of_kind(encoder, Bucketed):
        numbers, fields = _numbers(g, bucketed, columns), bucketed.values()
        found = g.Add(g.search(numbers, [field.edges for field in fields]), 1)
        ids.add_block(list(bucketed), g.Where(g.IsNaN(numbers), [[field.missing_row] for field in fields], found))
    return EncodedValues(lists, ids.transposed(), values.transposed() or g.ConstantOfShape(g.Concat(rows, [0], axis=0)))


def _of_kind[Kind: Field](encoder: Encoder, kind: type[Kind]) -> dict[int, Kind]:
    return {index: field for index, field in enumerate(encoder.fields) if isinstance(field, kind)}


def _numbers(g: Graph, fields: Mapping[int, Field], columns: Columns) -> Value:
    return g.stack([columns.numbers(field.column) for field in fields.values()])


def _id_rows(g: Graph, field: Categorical | Hashed, columns: Columns) -> tuple[Value, Value | None]:
    if isinstance(field, Hashed):
        keys, is_item = columns.keys(field.column)
        return g.cast(g.Mod(scrambled(g, keys), np.uint64(len(field.counts))), np.int64), is_item
    if field.reading not in CLOCK:
        keys, is_item = columns.keys(field.column)
        return g.look_up(keys, field.keys, field.rows(field.keys).astype(np.int64), UNSEEN_ROW), is_item
    seconds, hours = columns.seconds(field.column), np.append(HOUR * np.arange(7 * 24), MISSING_KEY)
    of_week = g.Where(g.Equal(seconds, MISSING_KEY), -1, g.Div(g.Mod(seconds, 7 * DAY), HOUR))
    return g.Gather(field.rows(CLOCK[field.reading](hours)).astype(np.int64), of_week), None


def _ranks(g: Graph, fields: Sequence[Numeric], numbers: Value) -> tuple[Value, Value]:
    """The table rows and the values, each [fields, rows]."""
    is_missing, squashed = g.IsNaN(numbers), g.Clip(_arcsinh(g, numbers), -SQUASH_BOUND, SQUASH_BOUND)
    # Before each knot, and after the last: where the line begins, its height there, and its slope.
    lines = [
        [np.append(0, field.knots), np.append(field.ranks[0], field.ranks), np.pad(_slopes(field), 1)]
        for field in fields
    ]
    starts = np.cumsum([0, *(len(field.knots) + 1 for field in fields[:-1])])[:, None]
    chosen = g.Add(g.search(squashed, [field.knots for field in fields]), starts)
    start, height, slope = (g.Gather(part, chosen) for part in np.concatenate(lines, axis=1))
    ranks = g.Where(is_missing, 0.5, g.Add(height, g.Mul(slope, g.Sub(squashed, start))))
    missing_rows = [[int(field.counts[MISSING_ROW] == 0)] for field in fields]
    return g.Where(is_missing, missing_rows, 1), g.cast(ranks, np.float32)


def _slopes(field: Numeric) -> np.ndarray:
    return np.diff(field.ranks) / np.diff(field.knots)


def _arcsinh(g: Graph, numbers: Value) -> Value:
    """ONNX Runtime has it for floats alone. The plain formula loses small numbers, and overflows on large ones."""
    size, square = g.Abs(numbers), g.Mul(numbers, numbers)
    plain = g.Log(g.Add(size, g.Sqrt(g.Add(square, 1.0))))
    large = g.Where(g.Greater(size, 1e100), g.Add(g.Log(size), np.log(2)), plain)
    return g.Where(g.Less(size, 1e-3), g.Mul(numbers, g.Sub(1.0, g.Div(square, 6.0))), g.Mul(g.Sign(numbers), large))


def _vector(g: Graph, field: Vector, numbers: Value) -> tuple[Value, Value]:
    is_missing = g.Equal(g.count(g.IsNaN(numbers)), len(field.means))
    scaled = g.Mul(g.Sub(g.cast(numbers, np.float32), field.means), field.factors)
    bounded = g.Clip(
        g.Where(g.IsNaN(scaled), np.float32(0), scaled), *np.array([-VECTOR_BOUND, VECTOR_BOUND], np.float32)
    )
    return g.Where(is_missing, int(field.counts[MISSING_ROW] == 0), 1), bounded
