"""A raw column as its distinct values, whichever type it arrives in. Training and scoring both read cells here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import CellError
from pipeline.readers import arrays, spelling, values, vectors
from pipeline.readers.cell_format import CellFormat, Zoning
from pipeline.readers.times import SERIAL_DATE, Times, read_times
from pipeline.settings.data import MAX_LIST_LENGTH, SERIAL_DAYS

MAX_CELL_BYTES = 2**20

_SIZED_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_SET_ZONE = "or train with data.time_zone, the zone of the log's clocks."


def refuse_long_cells(name: str, column: pa.Array) -> None:
    if column.type in _SIZED_TYPES and len(column) and column.get_total_buffer_size() > MAX_CELL_BYTES:
        sizes = pc.binary_length(column).fill_null(0).to_numpy()
        if sizes[row := int(sizes.argmax())] > MAX_CELL_BYTES:
            raise CellError(
                f"Column {name!r} holds a cell of {sizes[row]:,} bytes, and the limit is {MAX_CELL_BYTES:,}. "
                f"It begins {column[row].as_py()[:40]!r}.",
                row,
            )


@dataclass(frozen=True)
class Cells:
    """Text is parsed and hashed once per distinct value. Every reading has one entry for each of those."""

    name: str
    form: CellFormat
    # Numbers and times as they are; each row's vector; all else as trimmed text. Null where it is missing.
    distinct: pa.Array
    # Of each cell in `distinct`; for a list column, of each item.
    positions: NDArray
    # For a list column: the items in each row. An empty or null list has one, which is missing.
    lengths: NDArray[np.int32] | None = None
    # Of text: `distinct` as it came, wherever that may differ.
    untrimmed: pa.Array | None = None

    @classmethod
    def read(cls, name: str, column: pa.Array | pa.ChunkedArray, form: CellFormat) -> Cells:
        if name in form.vectors and arrays.is_supported(column.type):
            read = vectors.read_vectors(name, arrays.plain(column), form.list_separator)
            return cls(name, form, read, np.arange(len(read)))
        if not arrays.is_supported(column.type) or (arrays.is_list(column.type) and not form.has_items(name)):
            raise CellError(f"Column {name!r} has type {column.type}, and must hold ids, text, numbers or times.")
        array, lengths = arrays.plain(column), None
        source = form.source_types.get(name)
        is_typed = form.is_canonical and isinstance(arrays.item_type(column.type), pa.UuidType)
        is_uuid = source == "uuid" or (is_typed and source != "bytes")
        if form.has_items(name):
            array, lengths = _items(name, arrays.uuids_as_text(array) if is_uuid else array, form)
        if pa.types.is_boolean(array.type) or pa.types.is_null(array.type):
            array = array.cast(pa.int8())
        encoded = array.dictionary_encode(null_encoding="encode")
        cells = cls(name, form, encoded.dictionary, encoded.indices.to_numpy(), lengths)
        try:
            refuse_long_cells(name, cells.distinct)
        except CellError as error:
            raise CellError(str(error), cells.first_row(error.row)) from None
        if not values.is_text(array.type):
            return cells
        text = values.as_text(arrays.uuids_as_text(cells.distinct) if is_uuid else cells.distinct)
        text = pc.replace_substring_regex(text, r"^0+(\d+)$", r"\1") if name in form.padded else text
        return replace(cells, distinct=text, untrimmed=cells.distinct)

    def to_array(self) -> pa.Array:
        """The column again, as it reads."""
        items = self.distinct.take(self.positions)
        return (
            items if self.lengths is None else pa.LargeListArray.from_arrays(np.append(0, self.lengths.cumsum()), items)
        )

    def spellings(self) -> pa.Array:
        """Each distinct value as text, as it came."""
        is_kept = self.untrimmed is not None and values.is_string(self.untrimmed.type)
        return cast(pa.Array, self.untrimmed if is_kept else self.distinct).cast(pa.string())

    def of_rows(self, rows: NDArray[np.intp]) -> Cells:
        if self.lengths is None:
            return replace(self, positions=self.positions[rows])
        lengths = self.lengths[rows]
        items = np.arange(lengths.sum()) + (self.lengths.cumsum()[rows] - lengths.cumsum()).repeat(lengths)
        return replace(self, positions=self.positions[items], lengths=lengths)

    def keys(self) -> NDArray[np.int64]:
        return self._keys

    def row_keys(self) -> NDArray[np.int64]:
        """Of each cell or item."""
        return self.keys()[self.positions]

    def with_keys(self, keys: NDArray[np.int64]) -> Cells:
        """As they were found before."""
        vars(self)["_keys"] = keys
        return self

    @cached_property
    def _keys(self) -> NDArray[np.int64]:
        """A column's vocabulary, past rates and crosses all ask for them."""
        ids = self.distinct
        if values.is_time(ids.type) and self.name in self.form.zonings:
            self.times()
        if self.form.is_canonical:
            ids = spelling.canonical(ids, self.form.source_types.get(self.name), self.form.time_zone)
        elif self.form.reads_exponents and values.is_text(ids.type):
            ids = values.without_exponents(ids)
        return values.read_keys(ids)

    def numbers_and_text(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The numbers, with NaN for other values; and which of those are text."""
        return values.read_numbers(self.distinct)

    def numbers(self, takes_text: bool = False) -> NDArray[np.float64]:
        """NaN where a cell is missing. With `takes_text`, so is one of text that is no number gone wrong."""
        numbers, is_text = self.numbers_and_text()
        if is_text.any():
            self.refuse(
                values.matching(self.distinct, values.DAMAGED_NUMBER) if takes_text else is_text,
                "is numeric, but holds {}.",
            )
        return numbers

    def vectors(self, length: int) -> NDArray[np.float32]:
        lengths = vectors.lengths_of(self.distinct)
        if (is_odd := (lengths != length) & (lengths > 0)).any():
            raise CellError(
                f"Column {self.name!r} holds vectors of {length:,} numbers, and one of {lengths[is_odd][0]:,}. "
                "A missing vector is null or empty.",
                self.first_row(int(is_odd.argmax())),
            )
        return vectors.as_matrix(self.distinct, length)

    def seconds(self) -> NDArray[np.int64]:
        """As `Times` has them."""
        return self.times().seconds

    def times(self) -> Times:
        read, pattern = read_times(self.distinct, self.form), self.form.time_format
        self.refuse_ambiguous_zones(read)
        if (is_unread := (read.seconds == values.MISSING_KEY) & ~self.is_no_time()).any():
            self.refuse(
                is_unread & self.is_rounded(),
                "holds {}, a float that has lost its last digits. Write times as integers, text or timestamps.",
            )
            self.refuse(
                is_unread & values.matching(self.distinct, SERIAL_DATE),
                "holds {}, which looks like a spreadsheet's serial date. "
                f"Save it as ISO 8601, or train with data.time_format={SERIAL_DAYS}.",
            )
            expected = repr(pattern) if pattern else "ISO 8601"
            self.refuse(is_unread, f"holds {{}}, which is no time in the format {expected} (data.time_format).")
        self.refuse_other_zoning(read, self.form.zonings.get(self.name))
        return read

    def refuse_ambiguous_zones(self, read: Times) -> None:
        self.refuse(
            read.is_ambiguous,
            "holds {}, whose zone's name stands for several zones. Write its offset, "
            "or train with data.time_zone naming the one that is meant.",
        )

    def refuse_other_zoning(self, read: Times, known: Zoning | None) -> None:
        """Beside local times, one without a zone may be local too, or in UTC."""
        if known == "local":
            self.refuse(
                read.is_naive, f"holds {{}}, which lacks the zone that its times in training have. Add it, {_SET_ZONE}"
            )
        elif known == "naive":
            self.refuse(
                read.is_local,
                f"holds {{}}, in a local zone, while its times in training have none. Write them alike, {_SET_ZONE}",
            )

    def refuse_rounded_ids(self) -> None:
        """As pandas makes of long ids beside a null. They would pass for other ids, or for unseen ones."""
        source = self.form.source_types.get(self.name)
        was_as_coarse = source == "float32" or (source == "float64" and self.distinct.type != pa.float32())
        if self.form.is_canonical and not was_as_coarse:
            self.refuse(
                self.is_rounded(),
                "holds the id {} as a float, which has lost its last digits. Write it as an integer or as text.",
            )

    def is_rounded(self) -> NDArray[np.bool_]:
        return spelling.is_rounded(self.distinct)

    def fits_float64(self) -> bool:
        """Whether it has no id that float64 would round, or that float32 has."""
        sizes, is_rounded = np.abs(self.numbers_and_text()[0]), self.is_rounded()
        # pandas writes smaller floats without an exponent.
        return not (is_rounded if self.distinct.type == pa.float32() else (sizes >= 1e16) & ~is_rounded).any()

    def labels(self, rule: str) -> NDArray[np.float64]:
        """Numbers as they are, words for true and false as 1 and 0, and NaN where a cell is missing."""
        numbers, is_null = values.read_truth(self.distinct), self.distinct.is_null(nan_is_null=True)
        self.refuse(~np.isfinite(numbers) & ~is_null.to_numpy(zero_copy_only=False), f"holds {{}}; {rule}")
        return numbers

    def weights(self, noun: str = "weights") -> NDArray[np.float64]:
        numbers, _ = self.numbers_and_text()
        self.refuse(~((numbers >= 0) & (numbers < 1e100)), f"holds {{}}; {noun} are finite numbers, zero or above.")
        return numbers

    def is_missing(self) -> NDArray[np.bool_]:
        """For each row; of a list, whether its last item is."""
        flags = self.distinct.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)[self.positions]
        return flags if self.lengths is None else flags[self.lengths.cumsum() - 1]

    def is_no_time(self) -> NDArray[np.bool_]:
        """Missing, also as MySQL and pandas write a missing time."""
        is_null = self.distinct.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return is_null | (values.is_text(self.distinct.type) and values.matching(self.distinct, "^(0000-00-00|NaT$)"))

    def refuse(self, is_bad: NDArray[np.bool_], problem: str) -> None:
        """Raises an error for the first bad value, if there is one. It takes the place of {} in `problem`."""
        if is_bad.any():
            cell = self.distinct.slice(position := int(is_bad.argmax()), 1)
            value = (cell.cast(pa.string()) if values.is_time(cell.type) else cell)[0].as_py()
            found = "an empty cell" if value is None else repr(value)[:60]
            raise CellError(f"Column {self.name!r} {problem.replace('{}', found, 1)}", self.first_row(position))

    def first_row(self, position: int) -> int:
        cell = int((self.positions == position).argmax())
        return cell if self.lengths is None else int(np.searchsorted(self.lengths.cumsum(), cell, "right"))


def _items(name: str, array: pa.Array, form: CellFormat) -> tuple[pa.Array, NDArray[np.int32]]:
    """A list column's items in order, and how many each row has. Of a sequence, only the last are kept."""
    if values.is_text(array.type):
        refuse_long_cells(name, array)
        array = values.as_text(array)
        if (row := pc.index(pc.starts_with(array, "["), True).as_py()) >= 0:
            raise CellError(
                f"Column {name!r} holds {array[row].as_py()[:60]!r}. In text, a list is its items joined by "
                f"{form.list_separator!r} (data.list_separator), without brackets.",
                row,
            )
        array = pc.split_pattern(array, form.list_separator)
    if not arrays.is_list(array.type):
        return array, np.ones(len(array), np.int32)
    sizes = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    if name not in form.sequences and sizes.max(initial=0) > MAX_LIST_LENGTH:
        raise CellError(
            f"Column {name!r} holds a list of {sizes.max():,} items, and the limit is {MAX_LIST_LENGTH:,}. "
            "In data.sequences, it would keep its last items.",
            int(sizes.argmax()),
        )
    lengths = sizes.clip(1, form.sequence_length if name in form.sequences else None)
    wanted = np.arange(lengths.sum()) + (sizes.cumsum() - lengths.cumsum()).repeat(lengths)
    return array.flatten().take(pa.array(wanted, mask=(sizes == 0).repeat(lengths))), lengths.astype(np.int32)
