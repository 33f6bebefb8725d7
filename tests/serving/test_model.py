import json
import pickle
import shutil
import subprocess
import sys
from enum import Enum
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline import load_model
from pipeline.dataset.synthetic import generate_chunk
from pipeline.errors import CellError, UserError
from pipeline.features.few_rows import FEW_ROWS
from pipeline.models.ops import products

ROWS = generate_chunk("small", 5000, 5, 0)


@pytest.fixture(scope="module")
def model(fitted):
    return load_model(fitted.model)


def test_pandas_scores_as_arrow_does_in_row_order(model):
    order = np.random.default_rng(0).permutation(len(ROWS))
    frame = ROWS.to_pandas().iloc[order, ::-1].astype({"site": "category", "user": object, "ad": "Int64"})
    frame.iloc[::2, frame.columns.get_loc("user")] = frame["user"].iloc[::2].astype(str)
    frame = frame.astype({"user": "category", "device": "Sparse[int]"})
    assert model.predict(frame) == pytest.approx(model.predict(ROWS)[order], abs=1e-6)


def test_a_score_does_not_depend_on_its_batch(model):
    assert model.predict(ROWS.slice(4500, 1)) == pytest.approx(model.predict(ROWS)[4500], abs=1e-6)
    assert model.predict(ROWS.slice(0, 0)).shape == (0,)


def test_a_model_that_has_scored_can_be_sent_to_another_process(model):
    expected = model.predict(ROWS)
    assert (pickle.loads(pickle.dumps(model)).predict(ROWS) == expected).all()


def test_bf16_scores_are_close_and_need_the_instructions(fitted, model, monkeypatch):
    monkeypatch.setattr(products, "has_bf16", lambda device: True)
    assert 1e-6 < np.abs(load_model(fitted.model, "auto").predict(ROWS[:300]) - model.predict(ROWS[:300])).max() < 0.02
    monkeypatch.setattr(products, "has_bf16", lambda device: False)
    assert (load_model(fitted.model, "auto").predict(ROWS) == model.predict(ROWS)).all()
    for precision, message in {"bf16": "^precision=bf16 needs bf16 instructions", "half": "is none of"}.items():
        with pytest.raises(UserError, match=message):
            load_model(fitted.model, precision)


def test_a_few_rows_read_as_they_do_among_many_and_a_bad_cell_is_named(model):
    random = np.random.default_rng(0)
    ids, numbers = ["3", " 3.0", "03", "1.0E1", "true", "NA", "", None, "é", "7"], ["2.5", "1e1", "-inf", "null", None]
    cells = {name: numbers if name in ("price", "recency") else ids for name in model.columns}
    rows = pa.table({name: random.choice(np.array(own), FEW_ROWS + 1).tolist() for name, own in cells.items()})
    rows = rows.set_column(0, rows.column_names[0], rows[0].dictionary_encode())
    few = pa.concat_tables([rows[5:20], rows[20:60]])
    assert model.predict(few) == pytest.approx(model.predict(rows)[5:60], abs=1e-6)

    for bad, message in {"$3": "is numeric, but holds", "x" * 2**21: "holds a cell of"}.items():
        with pytest.raises(CellError, match=f"Column 'price' {message}") as raised:
            model.predict(rows[:3].drop_columns("price").append_column("price", [["1", "1", bad]]))
        assert raised.value.row == 2


class Tagged(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "tagged")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


def test_wrapped_ids_score_as_their_values(model):
    rows, member = ROWS[:2].drop_columns("user"), Enum("User", {"FIRST": "1"}, type=str).FIRST
    expected = model.predict(rows.append_column("user", [[1, 1]]))
    assert (model.predict(rows.append_column("user", Tagged().wrap_array(pa.array([1, 1])))) == expected).all()
    for cells in ([member, "1"], [member, 1], [bytearray(b"1"), 1]):
        frame = rows.to_pandas().assign(user=pd.Series(cells, dtype=object))
        assert (model.predict(frame) == expected).all()


def test_extreme_missing_and_unseen_values_give_proper_probabilities(model):
    numbers = [0.0, -0.0, -1.0, 5e-324, 1e308, -1e308, np.inf, -np.inf, np.nan, None]
    columns = {name: ["never seen", None] * 5 for name in model.columns} | {"price": numbers, "recency": numbers}
    probabilities = model.predict(pa.table(columns))
    assert ((probabilities > 0) & (probabilities < 1)).all()


def test_a_missing_column_is_named(model):
    with pytest.raises(UserError, match="no column 'price'"):
        model.predict(ROWS.drop_columns("price"))


def test_the_folder_holds_no_pickle_and_loads_from_a_url(fitted, model):
    assert {path.suffix for path in fitted.model.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    fsspec.filesystem("memory").put(str(fitted.model), "/model", recursive=True)
    assert (load_model("memory:///model").predict(ROWS) == model.predict(ROWS)).all()


def test_scoring_imports_neither_ray_nor_torchrec(fitted):
    script = "import sys, pipeline; pipeline.load_model(sys.argv[1]); print({'ray', 'torchrec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, fitted.model], text=True) == "set()\n"


def test_a_later_format_a_damaged_file_and_a_wrong_folder_are_refused(fitted, tmp_path):
    with pytest.raises(UserError, match=r"Did you mean .*model"):
        load_model(fitted.folder)
    folder = shutil.copytree(fitted.model, tmp_path / "model")
    (folder / "towers" / "afn" / "table-0.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="damaged"):
        load_model(folder)
    (folder / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_model(folder)


def test_large_tables_are_mapped_and_a_remote_model_is_copied_once_and_scores_the_same(
    fitted, model, tmp_path, monkeypatch
):
    for module in ("models.embedding", "serving.folder"):
        monkeypatch.setattr(f"pipeline.{module}.STACKED_VALUES", 1000)
    monkeypatch.setattr("pipeline.serving.folder.COPIED_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    files = fsspec.filesystem("memory")
    for name in ("old", "new"):
        files.put(str(fitted.model), f"/{name}", recursive=True)
    loaded = [load_model(f"memory:///{name}") for name in ("old", "new", "new")]
    [copy] = tmp_path.glob("afnplus.models-*/*/towers")
    assert Path("/proc/self/maps").read_text().count(f"{copy}/afn/table-0.safetensors\n") == 2
    (copy / "dnn" / "table-1.safetensors").unlink()
    loaded.append(load_model("memory:///new"))
    assert all((one.predict(ROWS) == model.predict(ROWS)).all() for one in loaded)
