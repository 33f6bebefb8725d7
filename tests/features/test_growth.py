import numpy as np
import pyarrow as pa

from pipeline.features.growth import grow_field
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span
from tests.features.fitting import data_settings, fit

DECAY = 1 - 1 / 14


def grow(field, ids, *overrides, roles=None):
    roles = np.zeros(len(ids), np.int8) if roles is None else np.int8(roles)
    blocks = [(Cells.read("ad", pa.array(ids), CellFormat()), roles, [Span(0, "log", len(ids))])]
    return grow_field(field, blocks, DECAY, data_settings(*overrides))


def first_field():
    return fit({"ad": [1, 1, 2, 2]})[0].fields[0]


def test_only_frequent_training_ids_are_added():
    grown = grow(first_field(), [0, 0, 1, 7, 9, 9], roles=[0, 1, 0, 0, 2, 4])
    assert grown.field.rows(np.array([0, 1, 2, 7, 9])).tolist() == [3, 1, 2, 0, 0]
    np.testing.assert_allclose(grown.field.counts, [1, 2 * DECAY + 1, 2 * DECAY, 2])


def test_over_a_year_the_table_stops_growing_and_no_two_ids_share_a_row():
    field, sizes = first_field(), []
    for day in range(365):
        before = dict(zip(field.keys.tolist(), field.rows(field.keys).tolist(), strict=True))
        field, _, new_rows, _ = grow(field, [1, *np.repeat(100 * (day + 1) + np.arange(50), 2)])
        after = dict(zip(field.keys.tolist(), field.rows(field.keys).tolist(), strict=True))
        assert all(after[key] == row for key, row in before.items() if key in after)
        assert len(set(after.values()) - {0}) == len(after)
        assert {row for key, row in after.items() if key not in before} == set(new_rows)
        sizes.append(len(field.counts))
    assert sizes[80] == sizes[-1] < 75 * 50
    assert after[1] == 1


def test_at_the_cap_a_frequent_new_id_takes_the_row_of_the_rarest():
    grown = grow(first_field(), [1, 5, 5, 5], "data.max_vocabulary=2")
    assert (grown.field.rows(np.array([1, 2, 5])).tolist(), grown.new_rows.tolist()) == ([1, 0, 2], [2])
