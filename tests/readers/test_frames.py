from collections import deque

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pipeline.errors import UserError
from pipeline.readers.frames import select
from tests.features.fitting import fit

IDS = ["b", None, "a", "b", "b", "c"]
LISTS = [["a", "b"], None, [], ["c", None], ["b"], ["a"]]
ROWS = pa.table({"café": IDS, "tags": LISTS})
VIEWS = pa.array(IDS, pa.string_view())


class Stream:
    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


def coded(indices, dictionary):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), pa.array(dictionary))


def with_ids(column):
    return ROWS.set_column(0, "café", column)


def with_lists(column):
    return ROWS.set_column(1, "tags", column)


FILLER = [f"x{number}" for number in range(120)]
POLARS = pl.from_arrow(ROWS)
FRAMES = {
    "polars": POLARS,
    "polars categories": POLARS.cast({"café": pl.Categorical, "tags": pl.List(pl.Categorical)}),
    "polars enums": POLARS.cast({"café": pl.Enum(["c", "b", "a"]), "tags": pl.List(pl.Enum(["c", "a", "b"]))}),
    "polars with a column that Arrow lacks": POLARS.with_columns(trace=pl.lit(1, pl.Int128)),
    "polars through Arrow": pa.table(POLARS.cast({"café": pl.Categorical, "tags": pl.List(pl.Categorical)})),
    "pandas on Arrow": ROWS.to_pandas(types_mapper=pd.ArrowDtype),
    "a stream": Stream(pa.concat_tables([ROWS[:0], ROWS[:2], ROWS[2:]])),
    "a batch": ROWS.to_batches()[0],
    "views": with_ids(VIEWS),
    "a dictionary of views": with_ids(VIEWS.dictionary_encode()),
    "dictionaries with nulls": with_ids(
        pa.chunked_array([coded([1, 0], [None, "b"]), coded([0, 1, 2, 3], ["a", "b", "b", "c", None])])
    ),
    "dictionaries too large to join": with_ids(
        pa.chunked_array(
            [coded([0, None], ["b", *FILLER]), coded([0, 1, 1, 2], ["a", "b", "c", *map(str.upper, FILLER)])]
        )
    ),
    "a dictionary of a dictionary": with_ids(coded(range(6), pa.array(IDS).dictionary_encode())),
    "runs": with_ids(
        pa.RunEndEncodedArray.from_arrays([2, 3, 4, 6, 7], VIEWS.cast(pa.string()).take([0, 1, 2, 3, 5]))[1:]
    ),
    "a dictionary of lists": with_lists(coded(range(5, -1, -1), LISTS[::-1])),
    "list views": with_lists(pa.array(LISTS[::-1], pa.list_view(pa.string()))[::-1]),
    "a name in another normal form": ROWS.rename_columns(["cafe\u0301 ", "tags"]),
}


@pytest.fixture(scope="module")
def encode():
    encoder, _ = fit(ROWS, "data.lists=[tags]", "data.min_count=1")

    def run(frame):
        [(items, lengths)], ids, _ = encoder.encode(encoder.read(select(frame, encoder.columns)))
        return items.tolist(), lengths.tolist(), ids.tolist()

    return run


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("few_rows", [0, 512])
def test_any_arrow_table_reads_as_the_plain_one(encode, frame, few_rows, monkeypatch):
    monkeypatch.setattr("pipeline.features.few_rows.FEW_ROWS", few_rows)
    assert encode(frame) == encode(ROWS)


def test_a_stream_without_batches_has_no_rows(encode):
    assert encode(pa.RecordBatchReader.from_batches(ROWS.schema, [])) == ([], [], [[]])


def test_polars_widest_integers_keep_their_digits():
    assert select(pl.DataFrame({"id": pl.Series([2**100], dtype=pl.Int128)}), ["id"]).to_pydict() == {
        "id": [str(2**100)]
    }


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (POLARS.with_columns(pl.Series("café", [object()] * 6, pl.Object)), "'café' has type Object"),
        (with_ids(pa.array([{"a": 1}] * 6)), "'café' has type struct"),
        (with_ids(pa.array([1] * 6, pa.duration("s"))), "'café' has type duration"),
        (with_lists(pa.array([[[1]]] * 6)), "'tags' has type list"),
        (Stream(POLARS.with_columns(trace=pl.lit(1, pl.Int128))), "Arrow cannot read this Stream"),
        (POLARS.lazy(), "not LazyFrame"),
        (pd.Series(IDS), "Arrow cannot read this Series"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused(encode, frame, cause):
    with pytest.raises(UserError, match=cause):
        encode(frame)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 0.5, None], [1.0, 0.5, None]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([np.ones(2, np.float32), np.zeros(2), [1, 0.5]], [[1.0, 1.0], [0.0, 0.0], [1.0, 0.5]]),
        ([deque("ab"), pd.Series(["c"]), frozenset("d"), ()], [["a", "b"], ["c"], ["d"], []]),
        ([[1, "a", None], None], [["1", "a", None], None]),
    ],
)
def test_python_cells_keep_their_meaning(cells, expected):
    assert select({"x": cells}, ["x"])["x"].to_pylist() == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [({"x": "abc"}, "each column is a list"), ({"x": [1], "y": [1, 2]}, "differ in length"), ([[1]], "must be a dict")],
)
def test_python_rows_of_no_clear_shape_are_refused(rows, message):
    with pytest.raises(UserError, match=message):
        select(rows, list(rows) if isinstance(rows, dict) else ["x"])
