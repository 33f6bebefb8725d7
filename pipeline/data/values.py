"""What a raw cell means, whichever type it arrives in. Training and scoring both read cells here."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pipeline.errors import UserError

MISSING_KEY = np.iinfo(np.int64).min
MISSING_TEXT = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"])

# Integers below this size are their own keys; longer ones are hashed as text.
_INTEGER_LIMIT = 10**18
_INTEGER = r"^(0|-?[1-9]\d{0,17})(\.0*)?$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_TRUTH = pa.array(["false", "true"])
_LABEL_WORDS = pa.array(["no", "yes", "false", "true"])


def is_supported(kind: pa.DataType) -> bool:
    """Whether a column of this type can be a field."""
    if pa.types.is_dictionary(kind):
        return is_supported(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return is_supported(kind.storage_type)
    return not (pa.types.is_nested(kind) or pa.types.is_temporal(kind))


class Cells:
    """A column as its distinct values, so that text is parsed and hashed once per value."""

    def __init__(self, name: str, column: pa.Array | pa.ChunkedArray) -> None:
        if not is_supported(column.type):
            raise UserError(f"Column {name!r} has type {column.type}; ids, text and numbers are supported.")
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        self.name = name
        self._positions: NDArray | slice = slice(None)
        if pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
            column = column.cast(pa.int8())
        self._is_text = not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type))
        if self._is_text:
            encoded = column.dictionary_encode(null_encoding="encode")
            self._positions, column = encoded.indices.to_numpy(), _as_text(encoded.dictionary)
        self._values = column

    def keys(self) -> NDArray[np.int64]:
        """A 64-bit key for each id. 42, 42.0 and "42" share one; "007" has its own.

        Stored models hold these keys, so the rule can never change without a migration.
        """
        values = self._values
        if self._is_text:
            return _text_keys(values)[self._positions]
        numbers = values.fill_null(0).to_numpy()
        with np.errstate(invalid="ignore"):
            keys = numbers.astype(np.int64)
        is_own_key = (keys == numbers) & (keys > -_INTEGER_LIMIT) & (keys < _INTEGER_LIMIT)
        if not is_own_key.all():
            keys[~is_own_key] = Cells(self.name, values.filter(~is_own_key).cast(pa.string())).keys()
        if values.null_count:
            keys[values.is_null().to_numpy(zero_copy_only=False)] = MISSING_KEY
        return keys

    def numbers(self) -> NDArray[np.float64]:
        """NaN where a cell is missing."""
        numbers, text, _ = self.numbers_and_text()
        if text is not None:
            raise UserError(f"Column {self.name!r} is numeric, but holds {text[:60]!r}.")
        return numbers

    def numbers_and_text(self) -> tuple[NDArray[np.float64], str | None, int]:
        """The numbers, with NaN for other cells; then the first cell of other text, and how many there are."""
        if not self._is_text:
            return _floats(self._values), None, 0
        is_number = pc.match_substring_regex(self._values, _NUMBER)
        is_text = ~is_number.fill_null(True).to_numpy(zero_copy_only=False)
        numbers = _floats(pc.if_else(is_number, self._values, None))[self._positions]
        first = self._values[int(is_text.argmax())].as_py() if is_text.any() else None
        return numbers, first, int(is_text[self._positions].sum())

    def labels(self) -> NDArray[np.int8]:
        """1, 0 or -1 as written; words for true and false become 1 and 0."""
        values = self._values
        if self._is_text:
            word = pc.bit_wise_and(pc.index_in(pc.ascii_lower(values), _LABEL_WORDS), 1).cast(pa.string())
            values = pc.if_else(pc.match_substring_regex(values, _NUMBER), values, word)
        numbers = _floats(values)
        is_label = np.isin(numbers, (-1, 0, 1))
        if not is_label.all():
            value = self._values[int(is_label.argmin())].as_py()
            found = "an empty cell" if value is None else repr(value)[:60]
            raise UserError(f"Label column {self.name!r} holds {found}; labels are 0/1, -1/1, true/false or yes/no.")
        return numbers.astype(np.int8)[self._positions]


def _floats(values: pa.Array) -> NDArray[np.float64]:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _as_text(values: pa.Array) -> pa.Array:
    try:
        text = values.cast(pa.string())
    except pa.ArrowInvalid:
        # Ids stored as raw bytes.
        text = pa.array(
            [value and value.decode(errors="backslashreplace") for value in values.to_pylist()], pa.string()
        )
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, MISSING_TEXT), None, text)


def _text_keys(text: pa.Array) -> NDArray[np.int64]:
    text = pc.coalesce(pc.index_in(pc.ascii_lower(text), _TRUTH).cast(pa.string()), text)
    is_integer = pc.match_substring_regex(text, _INTEGER).fill_null(False).to_numpy(zero_copy_only=False)
    is_word = text.is_valid().to_numpy(zero_copy_only=False) & ~is_integer
    keys = np.full(len(text), MISSING_KEY)
    digits = pc.list_element(pc.split_pattern(text.filter(is_integer), "."), 0)
    keys[is_integer] = digits.cast(pa.int64()).to_numpy()
    words = text.filter(is_word).cast(pa.binary()).to_numpy(zero_copy_only=False)
    keys[is_word] = np.fromiter(map(xxh3_64_intdigest, words), np.uint64, len(words)).view(np.int64)
    return keys
