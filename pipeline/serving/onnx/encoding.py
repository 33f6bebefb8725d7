"""An encoder's fields in a graph. `features` defines what each must compute."""

from collections.abc import Iterable, Sequence
from functools import cache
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

# Whole numbers up to this size have their ranks in a list.
LISTED_NUMBERS = 2**14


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
    rows = cache(lambda: g.Shape(columns.raw(encoder.columns[0]), end=1))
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
            ids.add(index, g.Expand(0, rows()))
        elif isinstance(field, Vector):
            found, scaled = _vector(g, field, columns.raw(field.column))
            ids.add(index, found)
            values.add_block(range(places[index].start, places[index].stop), g.Transpose(scaled))
    # Each kind of number takes many nodes, which its fields share.
    numeric = _of_kind(encoder, Numeric)
    counts = {
        index: field for index, field in numeric.items() if columns.is_whole(field.column) and _whole_numbers(field)
    }
    for chosen, rank in (
        (counts, _listed_ranks),
        ({index: numeric[index] for index in numeric if index not in counts}, _ranks),
    ):
        if chosen:
            found, ranks = rank(g, list(chosen.values()), columns)
            ids.add_block(list(chosen), found)
            values.add_block([places[index].start for index in chosen], ranks)
    if bucketed := _of_kind(encoder, Bucketed):
        numbers, fields = _numbers(g, bucketed.values(), columns), bucketed.values()
        found = g.Add(g.search(numbers, [field.edges for field in fields]), 1)
        ids.add_block(list(bucketed), g.Where(g.IsNaN(numbers), [[field.missing_row] for field in fields], found))
    return EncodedValues(
        lists, ids.transposed(), values.transposed() or g.ConstantOfShape(g.Concat(rows(), [0], axis=0))
    )


def _of_kind[Kind: Field](encoder: Encoder, kind: type[Kind]) -> dict[int, Kind]:
    return {index: field for index, field in enumerate(encoder.fields) if isinstance(field, kind)}


def _numbers(g: Graph, fields: Iterable[Field], columns: Columns) -> Value:
    return g.stack([columns.numbers(field.column) for field in fields])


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


def _whole_numbers(field: Numeric) -> range:
    """From below its first knot to above its last, if they are few."""
    low, high = np.sinh(field.knots[[0, -1]].clip(-30, 30))
    return range(int(low) - 2, int(high) + 2) if max(abs(low), abs(high)) < LISTED_NUMBERS else range(0)


def _listed_ranks(g: Graph, fields: Sequence[Numeric], columns: Columns) -> tuple[Value, Value]:
    """As `_ranks`, in a fifth of its nodes. Each field's list ends with its missing cell."""
    spans, numbers = list(map(_whole_numbers, fields)), g.stack([columns.raw(field.column) for field in fields])
    lows, highs = np.array([[span[0], span[-1]] for span in spans]).T[..., None]
    ends = np.cumsum([len(span) + 1 for span in spans])[:, None]
    places = g.Add(g.Min(g.Max(numbers, lows), highs), ends - 2 - highs)
    places, listed = (
        g.Where(g.Equal(numbers, MISSING_KEY), ends - 1, places),
        [np.append(span, np.nan) for span in spans],
    )
    rows = np.concatenate([field.rows(own) for field, own in zip(fields, listed, strict=True)], dtype=np.int64)
    ranks = np.concatenate([field.scales(own) for field, own in zip(fields, listed, strict=True)], dtype=np.float32)
    return g.Gather(rows, places), g.Gather(ranks, places)


def _ranks(g: Graph, fields: Sequence[Numeric], columns: Columns) -> tuple[Value, Value]:
    """The table rows and the values, each [fields, rows]."""
    numbers = _numbers(g, fields, columns)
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
