"""What a value means as an id, a number or a label."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

FEW_VALUES, SHORT_TEXT = 64, 64
MISSING_KEY = np.iinfo(np.int64).min
MISSING_TEXT = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"])

# Integers below this size are their own keys; longer ones are hashed as text.
INTEGER_LIMIT = 10**18
INTEGER = r"^(0|-?[1-9]\d{0,17})(\.0*)?$"
# With a point or a sign, which a hexadecimal id such as 12345e67 has not.
EXPONENT = r"^(-?\d\.\d+[eE]\+?\d\d?|-?\d[eE]\+\d\d?|0E-\d+)$"
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_WITH_UNIT = r"\p{Sc} ?-?[\d.,]*\d|[\d.,]*\d ?[\p{Sc}%]"
_WITH_COMMA = r"[\d.]*\d,\d+([eE][+-]?\d+)?"
_GROUPED = r"\d{1,3}([,' \x{a0}\x{202f}]\d{3})+([.,]\d+)?"
# A typographer's minus, an accountant's brackets, and full-width digits.
_TYPESET = r"\x{2212}[\d.,]+|\([\d.,]+\)|[\d.\x{ff0e}]*[\x{ff10}-\x{ff19}][\d.\x{ff0e}\x{ff10}-\x{ff19}]*"
DAMAGED_NUMBER = f"^[+-]?({_WITH_UNIT}|{_WITH_COMMA}|{_GROUPED}|{_TYPESET})$"
_TRUTH = pa.array(["false", "true"])
_LABEL_WORDS = pa.array(["no", "yes", "false", "true"])
# Arrow takes longer to convert a Python value than to run a function on a few rows.
_FALSE, _FIRST, _NO_TEXT = pa.scalar(False), pa.scalar(0), pa.scalar(None, pa.string())


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_text(kind: pa.DataType) -> bool:
    """Whether values of this type are read through their text, as bytes and decimals are."""
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return not (is_number or pa.types.is_temporal(kind) or pa.types.is_nested(kind))


def as_text(values: pa.Array) -> pa.Array:
    try:
        text = values if values.type == pa.string() else values.cast(pa.string())
        text.validate(full=True)
    except pa.ArrowInvalid:
        # Ids stored as raw bytes.
        raw = values.cast(pa.binary()).to_pylist()
        text = pa.array([value and value.decode(errors="backslashreplace") for value in raw], pa.string())
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, MISSING_TEXT), _NO_TEXT, text)


def without_exponents(text: pa.Array) -> pa.Array:
    """Spells out the whole numbers that Spark writes as 1.2345678E7, R as 1e+05 and Arrow, for a decimal, as 0E-9."""
    if not (has_exponent := matching(text, EXPONENT)).any():
        return text
    numbers = _floats(pc.if_else(has_exponent, text, None))
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < INTEGER_LIMIT)
    return pc.if_else(is_whole, pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string()), text)


def read_keys(values: pa.Array) -> NDArray[np.int64]:
    """A 64-bit key for each id. 42, 42.0 and "42" share one; "007" has its own.

    Stored models hold these keys, so the rule can never change without a migration.
    """
    if is_text(values.type):
        return _text_keys(values)
    if is_time(values.type):
        return _text_keys(values.cast(pa.string()))
    numbers = (values.fill_null(0) if values.null_count else values).to_numpy()
    with np.errstate(invalid="ignore"):
        keys = numbers.astype(np.int64)
    is_own_key = (keys == numbers) & (keys > -INTEGER_LIMIT) & (keys < INTEGER_LIMIT)
    if not is_own_key.all():
        keys[~is_own_key] = _text_keys(as_text(values.filter(~is_own_key)))
    if values.null_count:
        keys[_flags(values.is_null())] = MISSING_KEY
    return keys


def read_numbers(values: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The numbers, with NaN for other values; and which of those are not missing."""
    if is_time(values.type):
        values = values.cast(pa.string())
    if not is_text(values.type):
        return _floats(values), np.zeros(len(values), bool)
    if (is_number := matching(values, NUMBER)).all():
        return _floats(values), ~is_number
    return _floats(pc.if_else(is_number, values, _NO_TEXT)), _flags(values.is_valid()) & ~is_number


def matching(values: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Arrow compiles the pattern at each call, which takes longer than Python does to try it on a few values."""
    text = values if is_string(values.type) else values.cast(pa.string())
    if len(text) <= FEW_VALUES and (search := _python_search(pattern)):
        cells = text.to_pylist()
        # Python backtracks, and folds the case of other letters than RE2 does.
        if all(len(cell) <= SHORT_TEXT and cell.isascii() for cell in cells if cell):
            return np.array([cell is not None and search(cell) is not None for cell in cells], bool)
    return _flags(pc.match_substring_regex(text, pattern))


@cache
def _python_search(pattern: str) -> Callable[[str], object] | None:
    """None for a pattern with escapes that Python reads otherwise. RE2's $ allows no line break after it."""
    return None if re.search(r"\\[px]\{|\\s", pattern) else re.compile(pattern.replace("$", r"\z"), re.ASCII).search


def read_truth(values: pa.Array) -> NDArray[np.float64]:
    """Numbers as they are, and words for true and false as 1 and 0."""
    numbers, is_word = read_numbers(values)
    if not is_word.any():
        return numbers
    words = pc.index_in(pc.ascii_lower(values.cast(pa.string())), _LABEL_WORDS)
    return np.where(is_word, _floats(words) % 2, numbers)


def _floats(values: pa.Array) -> NDArray[np.float64]:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _flags(truths: pa.Array) -> NDArray[np.bool_]:
    return (truths.fill_null(_FALSE) if truths.null_count else truths).to_numpy(zero_copy_only=False)


def _text_keys(text: pa.Array) -> NDArray[np.int64]:
    is_integer, keys = matching(text, INTEGER), np.full(len(text), MISSING_KEY)
    if is_integer.any():
        integers = text if is_integer.all() else text.filter(is_integer)
        keys[is_integer] = pc.list_element(pc.split_pattern(integers, "."), _FIRST).cast(pa.int64()).to_numpy()
    if (is_word := _flags(text.is_valid()) & ~is_integer).any():
        words = text if is_word.all() else text.filter(is_word)
        raw = words.cast(pa.binary()).to_numpy(zero_copy_only=False)
        hashes = np.fromiter(map(xxh3_64_intdigest, raw), np.uint64, len(raw)).view(np.int64)
        truths = pc.index_in(pc.ascii_lower(words), _TRUTH)
        if truths.null_count < len(truths):
            hashes[_flags(truths.is_valid())] = truths.drop_null()
        keys[is_word] = hashes
    return keys
