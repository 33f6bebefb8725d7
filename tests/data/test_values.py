from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from pipeline.data.values import MISSING_KEY, Cells
from pipeline.errors import UserError


def cells(values, kind=None):
    return Cells("column", values if isinstance(values, pa.Array) else pa.array(values, kind))


@pytest.mark.parametrize(
    "column",
    [
        pa.array([42, None, -7, 0], pa.int32()),
        pa.array([42, None, -7, 0]).dictionary_encode(),
        pa.array([42.0, float("nan"), -7.0, -0.0]),
        pa.array([42.0, None, -7.0, 0.0], pa.float32()),
        pa.array(["42", "", "-7", "0"], pa.large_string()),
        pa.array([" 42.0", "NULL", "-7.00", "0.0"]).dictionary_encode(),
        pa.array([b"42", None, b"-7", b"0"]),
        pa.array([Decimal("42.0"), None, Decimal(-7), Decimal(0)]),
    ],
    ids=lambda column: str(column.type),
)
def test_an_integer_id_has_one_key_in_any_type(column):
    assert cells(column).keys().tolist() == [42, MISSING_KEY, -7, 0]


@pytest.mark.parametrize("large", [2**53, 10**18 - 1, 2**63 - 2, 2**64 - 2])
def test_large_neighbouring_ids_stay_distinct_and_match_their_text(large):
    ids = [large, large + 1, None]
    keys = cells(ids, pa.uint64()).keys().tolist()
    assert len(set(keys)) == 3
    assert keys == cells([value and str(value) for value in ids]).keys().tolist()


def test_text_keys_never_change():
    # XXH3-64 of "abc" is 0x78af5f94892f3950.
    assert cells(["abc", "True", "false", "7"]).keys().tolist() == [0x78AF5F94892F3950, 1, 0, 7]


def test_ids_that_only_look_alike_stay_distinct():
    assert len(set(cells(["7", "007", "7.5", "7.50", "+7", "a", "A", "é"]).keys())) == 8


def test_ids_of_raw_bytes_do_not_depend_on_their_neighbours():
    mixed = cells([b"plain", b"\xff\x00", b"\xff\x01"]).keys()
    assert len(set(mixed)) == 3
    assert mixed[0] == cells([b"plain"]).keys()[0]


def test_numbers_are_read_from_text():
    numbers = cells(["1.5", " -2e3", "", "NA", ".5", "+4", "inf"]).numbers()
    np.testing.assert_array_equal(numbers, [1.5, -2000, np.nan, np.nan, 0.5, 4, np.inf])
    with pytest.raises(UserError, match="'column' is numeric, but holds 'free'"):
        cells(["1.5", "free"]).numbers()


@pytest.mark.parametrize("pair", [[1, 0], [1.0, 0.0], [True, False], ["1.0", "0"], ["TRUE", "false"], ["Yes", "NO"]])
def test_label_spellings(pair):
    assert cells(pair).labels().tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "named"), [([0, 2], "2"), ([1, None], "an empty cell"), (["no", "maybe"], "'maybe'")]
)
def test_a_bad_label_is_named(values, named):
    with pytest.raises(UserError, match=f"holds {named};"):
        cells(values).labels()
