from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from pipeline.errors import UserError
from pipeline.readers.cells import MAX_CELL_BYTES, CellFormat, Cells
from pipeline.readers.times import hours, weekdays
from pipeline.readers.values import MISSING_KEY


def read(reading, values, **form):
    """One reading for each cell."""
    cells = Cells.read("column", values if isinstance(values, pa.Array) else pa.array(values), CellFormat(**form))
    return getattr(cells, reading)()[cells.positions]


def keys(values):
    return read("keys", values).tolist()


def items(values, **form):
    cells = Cells.read(
        "column", pa.array(values) if isinstance(values, list) else values, CellFormat(**form or {"lists": ["column"]})
    )
    return [part.tolist() for part in np.split(cells.keys()[cells.positions], cells.lengths.cumsum()[:-1])]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([42, None, -7, 0], pa.int32()),
        pa.array([42, None, -7, 0]).dictionary_encode(),
        pa.array([42.0, float("nan"), -7.0, -0.0]),
        pa.array([42.0, None, -7.0, 0.0], pa.float32()),
        pa.array([42, None, -7, 0], pa.int64()),
        pa.array(["42", "", "-7", "0"], pa.large_string()),
        pa.array(["42", None, "-7", "0"], pa.string_view()),
        pa.array([" 42.0", "NULL", "-7.00", "0.0"]).dictionary_encode(),
        pa.array([b"42", None, b"-7", b"0"]),
        pa.array([Decimal("42.0"), None, Decimal(-7), Decimal(0)]),
        pa.array([42, None, -7, 0], pa.decimal128(38, 9)),
        pa.array([42, None, -7, 0], pa.decimal32(5, 0)),
        pa.array(["4.2E1", None, "-7e+00", "0.0E0"]),
    ],
    ids=lambda column: str(column.type),
)
def test_an_integer_id_has_one_key_in_any_type(column):
    assert keys(column) == [42, MISSING_KEY, -7, 0]


@pytest.mark.parametrize("large", [2**53, 10**18 - 1, 2**63 - 2, 2**64 - 2])
def test_large_neighbouring_ids_stay_distinct_and_match_their_text(large):
    ids = [large, large + 1, None]
    found = keys(pa.array(ids, pa.uint64()))
    assert len(set(found)) == 3
    assert found == keys([value and str(value) for value in ids])


def test_text_keys_never_change():
    # XXH3-64 of "abc" is 0x78af5f94892f3950.
    assert keys(["abc", "True", "false", "7"]) == [0x78AF5F94892F3950, 1, 0, 7]


def test_format_1_keeps_its_keys_for_exponents_and_a_hexadecimal_id_has_none():
    assert keys(["1.2345678E7", "1e+05"]) == [12345678, 100_000]
    assert 100_000 not in [*read("keys", ["1e+05"], revision=1), *keys(["1e5"])]


def test_text_that_is_not_utf_8_is_read_as_its_bytes_are():
    raw = pa.array([b"caf\xe9", b"tea"])
    assert keys(raw.view(pa.string())) == keys(raw)


def test_ids_that_only_look_alike_stay_distinct():
    assert len(set(keys(["7", "007", "7.5", "7.50", "+7", "a", "A", "é"]))) == 8


def test_ids_of_raw_bytes_do_not_depend_on_their_neighbours():
    mixed = keys([b"plain", b"\xff\x00", b"\xff\x01"])
    assert len(set(mixed)) == 3
    assert mixed[0] == keys([b"plain"])[0]


def test_numbers_are_read_from_text():
    numbers = read("numbers", ["1.5", " -2e3", "", "NA", ".5", "+4", "inf"])
    np.testing.assert_array_equal(numbers, [1.5, -2000, np.nan, np.nan, 0.5, 4, np.inf])
    with pytest.raises(UserError, match="'column' is numeric, but holds 'free'"):
        read("numbers", ["1.5", "free"])


@pytest.mark.parametrize("weight", [-0.5, None, float("nan"), float("inf")])
def test_a_bad_weight_is_named(weight):
    with pytest.raises(UserError, match=r"'column' holds (-0.5|an empty cell|nan|inf); weights"):
        read("weights", [1.0, weight])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[3, 4], [], None, [None, 5]]),
        pa.array([[9], [3, 4], [], None, [None, 5]], pa.large_list(pa.int32()))[1:],
        pa.array([["3", "4.0"], [], None, ["", "5"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        pa.array(["3| 4", "", None, "|5"]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_list_has_the_same_items_in_any_type_and_an_empty_one_has_a_missing_item(column):
    assert items(column) == [[3, 4], [MISSING_KEY], [MISSING_KEY], [MISSING_KEY, 5]]


def test_single_values_and_all_null_columns_are_lists_too():
    assert items([1, None]) == [[1], [MISSING_KEY]]
    assert items([None, None]) == items([[], []]) == [[MISSING_KEY]] * 2


def test_a_sequence_keeps_its_last_items_in_order():
    form = {"sequences": ["column"], "sequence_length": 3}
    assert items([list(range(20_000)), [2, 1], []], **form) == [[19_997, 19_998, 19_999], [2, 1], [MISSING_KEY]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([[1], list(range(10_001))], "a list of 10,001 items, and the limit is 10,000"),
        (["a", "['a', 'b']"], "without brackets"),
        ([["a", "b"], ["x" * (MAX_CELL_BYTES + 1)]], "a cell of 1,048,577 bytes"),
    ],
)
def test_a_bad_list_is_refused_with_its_row(values, cause):
    with pytest.raises(UserError, match=cause) as caught:
        items(values)
    assert caught.value.row == 1


SATURDAY = datetime(2026, 3, 7, 14, tzinfo=UTC)


@pytest.mark.parametrize(
    ("value", "kind", "time_format"),
    [
        (SATURDAY, pa.timestamp("ns", "Asia/Tokyo"), None),
        (SATURDAY.replace(tzinfo=None), pa.timestamp("s"), "%y%m%d%H"),
        ("2026-03-07T14:00:00.123456Z", None, None),
        ("2026-03-07 09:00:00-05:00", None, "ms"),
        ("2026-03-07 19:30+0530", None, None),
        ("2026-03-07 14:00:00 UTC", None, None),
        (26030714, None, "%y%m%d%H"),
        ("26030714.0", None, "%y%m%d%H"),
        ("07/03/2026 14:00", None, "%d/%m/%Y %H:%M"),
        (SATURDAY.timestamp() + 0.5, None, "s"),
        (str(int(SATURDAY.timestamp()) * 1000), None, "ms"),
    ],
)
def test_a_time_is_the_same_in_any_form(value, kind, time_format):
    seconds = read("seconds", pa.array([value, None], kind), time_format=time_format)
    assert seconds.tolist() == [SATURDAY.timestamp(), MISSING_KEY]
    assert (hours(seconds).tolist(), weekdays(seconds).tolist()) == ([14, MISSING_KEY], [5, MISSING_KEY])


@pytest.mark.parametrize("value", [date(2026, 3, 7), "2026-03-07", 20260307])
@pytest.mark.parametrize("time_format", [None, "s"])
def test_a_date_is_its_midnight(value, time_format):
    assert read("seconds", [value], time_format=time_format).tolist() == [SATURDAY.replace(hour=0).timestamp()]


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        ("03/07/2026", None),
        ("2026-02-30", None),
        (1772892000, None),
        (14102100, None),
        (1772892000000, "s"),
        (1772892000, "ms"),
    ],
)
def test_an_ambiguous_or_impossible_time_is_refused(value, time_format):
    with pytest.raises(UserError, match=f"holds '?{value}.*data.time_format"):
        read("seconds", [value], time_format=time_format)
