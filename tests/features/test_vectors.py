import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline.errors import UserError
from pipeline.features.inference import fit_column
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.frames import select
from pipeline.readers.parts import Span
from tests.features.fitting import data_settings, encode, fit

FORM = CellFormat(vectors=["v"])
MATRIX = np.random.default_rng(0).normal([0, 100, 5, 0], [1, 10, 0, 1e-6], (200, 4))
LABELS = np.arange(200, dtype=np.int8) % 2


def inferred(cells):
    block = Cells.read("v", pa.array(cells), FORM), LABELS, [Span(0, "log", len(cells))]
    return fit_column("v", "vectors", lambda: [block], data_settings())


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1.5, -2, 30], None], pa.list_(pa.float32(), 3)),
        pa.array([[1.5, -2, 30], []], pa.list_(pa.float16())),
        pa.array([[1.5, -2, 30], [None] * 3]),
        *(pa.array([text, ""]) for text in ("[1.5, -2, 3e1]", "[ 1.5 -2.\n 30. ]", "1.5|-2|30", "{1.5,-2,30}")),
        select(pd.DataFrame({"v": [np.array([1.5, -2, 30]), np.nan]}), ["v"])["v"],
        select([{"v": [1.5, -2, 30]}, {}], ["v"])["v"],
        select({"v": np.array([[1.5, -2, 30], [np.nan] * 3])}, ["v"])["v"],
    ],
)
def test_a_vector_reads_alike_in_every_form(column):
    np.testing.assert_array_equal(Cells.read("v", column, FORM).vectors(3), [[1.5, -2, 30], [np.nan] * 3])


@pytest.mark.parametrize(("text", "message"), [("[1 2 ... 3]", "'...' in one is no number"), ("1,5|2,5|3", "'1,5'")])
def test_a_vector_that_is_cut_short_or_has_decimal_commas_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        Cells.read("v", pa.array([text]), FORM)


def test_each_dimension_is_standardised_and_bounded():
    encoder, verdicts = fit({"v": [*MATRIX, None]}, "data.vectors=[v]", blocks=3)
    assert verdicts["v"].description == "4 numbers, 0.5% missing"
    values = encode(encoder, {"v": list(MATRIX)}).values
    np.testing.assert_allclose([values.mean(axis=1), values.std(axis=1)], [[0] * 4, [1, 1, 0, 1]], atol=1e-4)
    odd = encode(encoder, {"v": [None, [np.inf, None, np.inf, -1.0]]})
    assert (odd.ids.tolist(), odd.values.T.tolist()) == ([[0, 1]], [[0] * 4, [8, 0, 0, -8]])


def test_one_wrong_length_is_refused_and_many_are_no_vectors():
    with pytest.raises(UserError, match="log: Column 'v' holds vectors of 4 numbers, and one of 3"):
        inferred([*MATRIX[1:], MATRIX[0, :3]])
    assert inferred([row[: 1 + index % 4] for index, row in enumerate(MATRIX)]).kind == "set aside"


def test_a_dimension_that_holds_the_label_gives_it_away():
    assert not inferred(list(MATRIX)).gives_label_away
    assert inferred(list(np.column_stack([MATRIX, LABELS]))).gives_label_away


def test_vectors_in_text_do_not_pass_for_ids():
    with pytest.raises(UserError, match=r"looks like vectors in text.*data\.vectors"):
        fit({"v": [str(row.tolist()) for row in MATRIX] * 2})
