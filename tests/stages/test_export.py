"""One small model with every kind of field and of raw type, as ONNX."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from xxhash import xxh3_64_intdigest

from pipeline import export, load_model
from pipeline.errors import UserError
from pipeline.evaluation.metrics import sigmoid
from tests.support import run_stage, served

pytestmark = pytest.mark.usefixtures("undrawn")

ROWS, START = 3000, 1_772_000_000
CITIES = ["Zürich", " padded ", "東京\u3000", "007", "true", "NA", None, "a b"]
OVERRIDES = (
    *("data.label=click", "data.hashed=[device,site]", "data.buckets=[age]", "data.categorical=[rate]"),
    *("data.sequences=[history]", "data.sequence_length=3", "data.timestamps=[millis]", "data.time_format=ms"),
    *("data.crosses=[[city,tags]]", "data.intersections=[[tags,likes]]", "data.time_zone=Europe/Berlin"),
    *(
        "data.negative_rate=0.8",
        "data.shared=[[liked,likes]]",
        "towers=[dnn]",
        "towers.dnn.hidden=[8]",
        "train.epochs=1",
    ),
)


def make_log():
    random = np.random.default_rng(0)

    def drawn(values):
        return [values[index] for index in random.integers(0, len(values), ROWS)]

    def lists(values):
        return [drawn(values)[:size] for size in random.integers(0, 6, ROWS)]

    user, seconds = random.integers(0, 300, ROWS), np.sort(random.integers(START, START + 60 * 86_400, ROWS))
    columns = {
        "user": [f"u{one}" for one in user],
        "city": drawn(CITIES),
        "slot": ["rare", *drawn(["top", "side"])[1:]],
        "device": drawn(["phone", "tablet", "tv"]),
        "site": drawn([-3, 5, 2**40, None]),
        "post": drawn([2**62 + 1, 2**62 + 2, 7, None]),
        "rate": drawn([0.1, 0.25, 3.0, None]),
        "tiny": random.standard_normal(ROWS) * 1e-9,
        "probability": drawn([*map(str, random.random(40)), "n/a", "unknown"]),
        "age": drawn([*range(18, 80), None]),
        "price_count": random.geometric(0.05, ROWS),
        "history": lists([1, 2, 3, 4, None]),
        "tags": lists([*"abcd", None]),
        "likes": lists([*"cdef"]),
        "liked": drawn([*"cg"]),
        "time": pa.array(seconds, pa.timestamp("s", "UTC")),
        "millis": seconds[::-1] * 1000,
    }
    return pa.table(
        columns | {"click": random.random(ROWS) < sigmoid(user % 3 - 1.0 + np.equal(columns["slot"], "top"))}
    )


LOG = make_log()
ODD = {
    "user": ["nobody", None, f" {LOG['user'][0]} ", ""],
    "city": [normalize("NFD", "Zürich"), "TRUE", "padded", "7"],
    "slot": ["rare"] * 4,
    "device": ["watch", None, "phone", "tv"],
    "site": [12345, -1, None, 10**17],
    "post": [2**62 + 3, 2**62 + 1, None, 8],
    "rate": [0.3, None, 3.0, -1e30],
    "tiny": [None, 1e308, -1e308, 0.0],
    "probability": ["1e-3", "other", None, "-inf"],
    "age": [None, -5, 1000, 40],
    "price_count": [None, 10**15, -1, 3],
    "history": [[], None, [9, 9, 1, None, 2, 3], [None]],
    "tags": [["new", "new", "c", "c", "old", "a"], [], None, [None, "d"]],
    "likes": [["c", "new", "newer", "a"], ["c", "g"], [], [None, "d"]],
    "liked": ["e", "f", "new", None],
    "time": [None, datetime(2026, 10, 25, 3, 30), datetime(1969, 7, 20), datetime(2051, 6, 1, 23, 59)],
    "millis": [None, 1_792_890_000_000, 1_792_889_999_999, 0],
}


def as_served(rows):
    """With the two inputs that are no raw values."""
    table = pa.table(rows)
    time = table["time"] if table["time"].type.tz else pa.compute.assume_timezone(table["time"], "Europe/Berlin")
    keys = [
        text and int(np.uint64(xxh3_64_intdigest(text.encode())).view(np.int64)) for text in table["device"].to_pylist()
    ]
    seconds = time.cast(pa.timestamp("s", "UTC")).cast(pa.int64()).to_pylist()
    columns = table.drop_columns("time").to_pydict()
    return columns | {"time": seconds, "device": keys, "probability_input": columns["probability"]}


@pytest.fixture(scope="module")
def run(standing_worker, tmp_path_factory):
    pq.write_table(LOG, path := tmp_path_factory.mktemp("export") / "log.parquet")
    return run_stage("fit", path.with_name("run"), f"data.train={path}", *OVERRIDES)


@pytest.fixture(scope="module")
def graph(run):
    return export(run.model, run.folder / "onnx")


def described(graph):
    return json.loads(graph.with_name("model.json").read_text())


def test_every_kind_of_field_scores_from_raw_values(run, graph):
    model, batches = (
        load_model(run.model),
        [LOG, ODD | {"time": [None, *ODD["time"][1:2], None, None]}, LOG[:1], LOG[:0]],
    )
    batches.append(pa.table(ODD | {"time": pa.array(ODD["time"], pa.timestamp("s", "UTC"))}))
    assert {field.kind for field in model.encoder.fields} >= {"hashed", "buckets", "numeric", "past rate", "past count"}
    for rows, outputs in zip(batches, served(graph, *map(as_served, batches)), strict=True):
        assert outputs["probability"] == pytest.approx(model.predict(rows), abs=1e-5)


def test_the_description_says_what_each_input_takes_and_what_was_checked(graph):
    description = described(graph)
    inputs = {name: (port["type"], port["takes"]) for name, port in description["inputs"].items()}
    assert {name: one for name, one in inputs.items() if one[1] != "value"} == {
        "device": ("int64", "key"),
        "time": ("int64", "unix_seconds"),
    }
    assert [inputs[name][0] for name in ("tags", "post", "rate", "age")] == ["string", "int64", "double", "int64"]
    assert (description["check"]["rows"], description["check"]["largest_difference"] < 1e-5) == (ROWS, True)
    assert b"/pipeline/" not in graph.read_bytes()


def test_rounded_tables_lie_beside_the_graph_once_they_are_large(run, graph, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pipeline.serving.onnx.tables.MAX_INLINE_BYTES", 0)
    monkeypatch.setattr("pipeline.serving.onnx.tables.ALIGNMENT", 64)
    monkeypatch.setattr("pipeline.serving.onnx.tables.PIECE_VALUES", 1000)
    output = shutil.copytree(graph.parent, tmp_path / "onnx")
    with pytest.raises(UserError, match="of another model or export"):
        export(run.model, output, ["onnx.tables=int8"])
    assert (output / "model.onnx").read_bytes() == graph.read_bytes()
    expected, sizes = load_model(run.model).predict(LOG), []
    for kind, tolerance in {"fp16": 2e-3, "int8": 5e-2}.items():
        path = export(run.model, output, [f"onnx.tables={kind}", "overwrite=true"])
        assert served(path, as_served(LOG))[0]["probability"] == pytest.approx(expected, abs=tolerance)
        found = described(path)["check"]["by_tables"]
        assert found[kind]["auc"] == pytest.approx(found["fp32"]["auc"], abs=0.005)
        sizes.append(found["fp32"]["bytes"] - found[kind]["bytes"])
        assert (output / "model.onnx.data").stat().st_size == described(path)["sizes"]["model.onnx.data"]
    assert 0 < sizes[0] < sizes[1]
    assert "largest difference" in capsys.readouterr().out


def test_a_graph_that_differs_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.serving.onnx.columns.CROSS_SHIFT", 4)
    with pytest.raises(UserError, match=r"Nothing is exported: .* differs from load_model"):
        export(run.model, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    with pytest.raises(UserError, match=r"onnx.keys names 'usr'.*Did you mean 'user'"):
        export(run.model, tmp_path, ["onnx.keys=[usr]"])


@pytest.mark.usefixtures("standing_worker")
def test_columns_of_a_csv_file_have_the_types_that_a_reader_would_give_them(tmp_path, capsys):
    rows = LOG.select(["user", "site", "post", "tiny", "price_count", "click"])
    csv.write_csv(rows, path := tmp_path / "log.csv")
    run = run_stage("fit", tmp_path / "run", f"data.train={path}", "data.label=click", "towers=[lr]", "train.epochs=1")
    path.unlink()
    graph = export(run.model, tmp_path / "onnx")
    assert "There are no real rows to check on" in capsys.readouterr().out
    assert served(graph, rows.to_pydict())[0]["probability"] == pytest.approx(
        load_model(run.model).predict(rows), abs=1e-5
    )


def test_a_model_of_an_earlier_release_takes_keys(tmp_path):
    registry = Path(__file__).parents[1] / "formats" / "2" / "registry"
    scored = registry.with_name("scored.parquet")
    description = described(export(registry, tmp_path, [f"input={scored}"]))
    assert {name: port["takes"] for name, port in description["inputs"].items() if port["takes"] != "key"} == {
        "price": "value",
        "age": "value",
        "seen": "unix_seconds",
    }
    assert description["check"]["source"] == str(scored)
