"""Raw columns in a graph, read as keys, numbers and times. `readers` does the same for Arrow."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.features.crosses import CROSS_SHIFT
from pipeline.features.histograms import SPLITMIX_FACTORS, SPLITMIX_SHIFTS, run_starts
from pipeline.features.inputs import Input
from pipeline.readers import spelling, values, zones
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.times import DAY
from pipeline.readers.values import INTEGER_LIMIT, MISSING_KEY
from pipeline.serving.onnx.graph import Graph, Value
from pipeline.settings.data import EPOCH_UNITS, intersection_names

# In a list of int64, where the missing key pads. In one of strings it is any text for missing but the empty one.
MISSING_ITEM = MISSING_KEY + 1
# For text that the model does not know. No vocabulary has it, nor those just above it.
UNKNOWN_KEY = MISSING_KEY + 2
COMMON_TEXT = [*values.MISSING_TEXT.to_pylist(), "0", "1", "true", "True", "TRUE", "false", "False", "FALSE"]
# ONNX Runtime fails on a number that a double cannot hold.
PARSED_NUMBER = r"(?i)[+-]?((\d{1,200}\.?\d{0,200}|\.\d{1,200})(e[+-]?0*\d\d?)?|inf|infinity)"
ZONE_YEARS = 130


class Keys(NamedTuple):
    # [rows]; of a list, [rows, places].
    keys: Value
    # Of a list: the places that hold its items, of which each row has at least one.
    is_item: Value | None = None


class Columns:
    def __init__(
        self, graph: Graph, given: Mapping[str, tuple[Value, Input]], form: CellFormat, texts: Callable[[str], pa.Table]
    ) -> None:
        self._graph, self._given, self._form, self._texts = graph, given, form, texts
        # Several fields read one column.
        self.keys, self.numbers, self.seconds = cache(self._keys), cache(self._numbers), cache(self._seconds)
        self._text, self._common = cache(self._trimmed), cache(self._intersection)

    def raw(self, name: str) -> Value:
        return self._given[name][0]

    def is_whole(self, name: str) -> bool:
        """Whether it arrives as integers that are its numbers."""
        return name in self._given and (self._given[name][1].type, self._given[name][1].takes) == ("int64", "value")

    def _keys(self, name: str) -> Keys:
        for first, second in self._form.intersections:
            if name in (names := intersection_names(first, second)):
                return self._common(first, second)[names.index(name)]
        if name in self._form.derived:
            return self._product(list(map(self.keys, self._form.derived[name])))
        return self._items(name, self._cell_keys(name))

    def _numbers(self, name: str) -> Value:
        g = self._graph
        if name in self._form.derived:
            return g.cast(self.keys(name).keys, np.float64)
        raw, given = self._given[name]
        if given.type == "double":
            return raw
        if given.type == "string":
            text = self._text(name)
            return g.cast(g.Where(g.RegexFullMatch(text, pattern=PARSED_NUMBER), text, "nan"), np.float64)
        numbers = g.cast(raw, np.float64)
        is_none = g.Greater(g.Abs(numbers), 2.0**53) if given.takes == "key" else g.Equal(raw, MISSING_KEY)
        return g.Where(is_none, np.nan, numbers)

    def _seconds(self, name: str) -> Value:
        """On the clocks of the model's zone; or the missing key."""
        g, form = self._graph, self._form
        unit = EPOCH_UNITS[str(form.time_format)] if self._given[name][1].takes == "value" else 1
        seconds = g.Floor(g.Div(self.numbers(name), float(unit)))
        if form.time_zone:
            changes, offsets = _clock_changes(form.time_zone)
            seconds = g.Add(seconds, g.Gather(offsets, g.Squeeze(g.search(g.stack([seconds]), [changes]), [0])))
        return g.Where(g.IsNaN(seconds), MISSING_KEY, g.cast(seconds, np.int64))

    def _trimmed(self, name: str) -> Value:
        """One more cell keeps the result from having no width."""
        g, raw = self._graph, self.raw(name)
        parts, _ = g.node("StringSplit", [g.Concat(g.Reshape(raw, [-1]), ["."], axis=0)], 2, maxsplit=0)
        return g.Reshape(g.Slice(parts, [0], [-1]), g.Shape(raw), allowzero=1)

    def _cell_keys(self, name: str) -> Value:
        g, (raw, given) = self._graph, self._given[name]
        texts = self._texts(name)
        if given.type == "string":
            return g.look_up(self._text(name), *self._with_variants(name, texts), UNKNOWN_KEY)
        own = raw
        if given.type == "double":
            is_own = g.And(g.Equal(raw, g.Floor(raw)), g.Less(g.Abs(raw), float(INTEGER_LIMIT)))
            own = g.Where(is_own, g.cast(raw, np.int64), g.Where(g.IsNaN(raw), MISSING_KEY, UNKNOWN_KEY))
        if not len(texts):
            return own
        found = g.look_up(raw, *self._as_numbers(name, texts), UNKNOWN_KEY)
        return g.Where(g.Equal(found, UNKNOWN_KEY), own, found)

    def _with_variants(self, name: str, texts: pa.Table) -> tuple[NDArray, NDArray]:
        """The spellings that training saw, and the usual others."""
        text, form = texts["text"].combine_chunks(), self._form
        usual = spelling.canonical(values.as_text(text), form.source_types.get(name), None).cast(text.type)
        common = pa.array(COMMON_TEXT, text.type)
        parts = [texts, pa.table([common, Cells.read(name, common, CellFormat()).row_keys()], schema=texts.schema)]
        for variant in (usual, pc.utf8_normalize(usual, "NFD")):
            parts.append(texts.set_column(0, "text", variant).filter(pc.not_equal(variant, text)))
        found = pa.concat_tables(parts).group_by("text", use_threads=False).aggregate([("key", "first")])
        return found["text"].to_numpy(), found["key_first"].to_numpy()

    def _as_numbers(self, name: str, texts: pa.Table) -> tuple[NDArray, NDArray]:
        """Of ids that are numbers, and too long or too fine to be their own keys."""
        texts = texts.filter(values.matching(texts["text"].combine_chunks(), values.NUMBER))
        numbers = texts["text"].cast(pa.float64()).to_numpy()
        is_hashed = (numbers != np.floor(numbers)) | (np.abs(numbers) >= INTEGER_LIMIT)
        texts, numbers = texts.filter(is_hashed), numbers[is_hashed]
        keys = texts["key"].to_numpy()
        if self._given[name][1].type == "int64":
            is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2.0**64)
            exact = [int(Decimal(text)) % 2**64 for text in texts["text"].filter(is_whole).to_pylist()]
            wrapped, firsts = np.unique(np.array([*exact, 0], np.uint64).view(np.int64), return_index=True)
            return wrapped[wrapped > UNKNOWN_KEY], np.append(keys[is_whole], 0)[firsts[wrapped > UNKNOWN_KEY]]
        if self._form.source_types.get(name) == "float32":
            numbers, keys = np.append(numbers, numbers.astype(np.float32)), np.tile(keys, 2)
        numbers, firsts = np.unique(np.append(numbers, 0), return_index=True)
        return numbers, np.append(keys, 0)[firsts]

    def _items(self, name: str, keys: Value) -> Keys:
        g, (raw, given) = self._graph, self._given[name]
        if not self._form.has_items(name):
            return Keys(keys)
        is_item = g.Not(g.Equal(raw, "" if given.type == "string" else MISSING_KEY))
        if name in self._form.sequences:
            from_last = g.CumSum(g.cast(is_item, np.int64), 1, reverse=1)
            is_item = g.And(is_item, g.LessOrEqual(from_last, self._form.sequence_length))
        return self._never_empty(g.Where(g.Equal(keys, MISSING_ITEM), MISSING_KEY, keys), is_item)

    def _never_empty(self, keys: Value, is_item: Value) -> Keys:
        """An empty list holds one missing item."""
        g = self._graph
        missing = g.Expand(MISSING_KEY, g.Concat(g.Shape(keys, end=1), [1], axis=0))
        keys, is_item = g.Concat(keys, missing, axis=1), g.Concat(is_item, g.Equal(missing, 0), axis=1)
        is_empty = g.Unsqueeze(g.Equal(g.count(is_item), 0), [1])
        return Keys(keys, g.Concat(g.Slice(is_item, [0], [-1], [1]), is_empty, axis=1))

    def _product(self, parts: Sequence[Keys]) -> Keys:
        g, is_item, mixed = self._graph, next((part.is_item for part in parts if part.is_item), None), None
        for part in parts:
            mixed = scrambled(g, g.Unsqueeze(part.keys, [1]) if is_item and not part.is_item else part.keys, mixed)
        return Keys(_as_ids(g, mixed), is_item)

    def _intersection(self, *names: str) -> tuple[Keys, Keys]:
        """The list of shared ids, and their number."""
        g, sides = self._graph, []
        for name, cell_keys in zip(names, self._told_apart(names), strict=True):
            keys, is_item = self._items(name, cell_keys)
            sides.append(g.Where(is_item, keys, MISSING_KEY) if is_item else g.Unsqueeze(keys, [1]))
        first, own = sides[0], g.Unsqueeze(sides[0], [2])
        is_shared = g.Greater(g.count(g.Equal(own, g.Unsqueeze(sides[1], [1]))), 0)
        is_first = g.Equal(g.count(g.Trilu(g.Equal(own, g.Unsqueeze(first, [1])), -1, upper=0)), 0)
        is_item = g.And(g.And(is_shared, is_first), g.Not(g.Equal(first, MISSING_KEY)))
        return self._never_empty(_as_ids(g, scrambled(g, first)), is_item), Keys(g.count(is_item))

    def _told_apart(self, names: Sequence[str]) -> list[Value]:
        """Two columns' keys, in which unknown text has one key for each spelling in the batch."""
        g, keys = self._graph, list(map(self._cell_keys, names))
        if any(self._given[name][1].type != "string" for name in names):
            return keys
        texts = [g.Reshape(self._text(name), [-1]) for name in names]
        _, _, numbers = g.node("Unique", [g.Concat(*texts, ["."], axis=0)], 3)
        sizes = g.Concat(*map(g.Shape, texts), [1], axis=0)
        parts = g.node("Split", [g.Add(numbers, UNKNOWN_KEY), sizes], 3)
        return [
            g.Where(g.Equal(own, UNKNOWN_KEY), g.Reshape(part, g.Shape(own), allowzero=1), own)
            for own, part in zip(keys, parts, strict=False)
        ]


def scrambled(g: Graph, keys: Value, offset: Value | None = None) -> Value:
    """As `histograms.scrambled`."""
    first, *factors = SPLITMIX_FACTORS
    mixed = g.Mul(g.cast(keys, np.uint64), first)
    mixed = g.Add(mixed, offset) if offset else mixed
    for shift, factor in zip(SPLITMIX_SHIFTS, [*factors, None], strict=True):
        mixed = g.BitwiseXor(mixed, g.BitShift(mixed, np.uint64(shift), direction="RIGHT"))
        mixed = g.Mul(mixed, factor) if factor else mixed
    return mixed


def _as_ids(g: Graph, hashes: Value | None) -> Value:
    return g.cast(g.BitShift(hashes, np.uint64(CROSS_SHIFT), direction="RIGHT"), np.int64)


def _clock_changes(zone: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The moments from 1970 on; and the offset from UTC before each, and after the last."""
    days = DAY * np.arange(366 * ZONE_YEARS)
    changed = days[:-1][np.diff(zones.to_clock(days, zone) - days) != 0]
    moments = np.unique(np.append(0, changed[:, None] + np.arange(0, DAY + 1, 900)))
    offsets = zones.to_clock(moments, zone) - moments
    starts = run_starts(offsets)
    return moments[starts[1:]].astype(np.float64), offsets[starts].astype(np.float64)
