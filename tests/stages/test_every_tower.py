"""One run with every tower in conf/ and one of a user's, on a log with a sequence, crosses and awkward names."""

import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline import export, load_model
from pipeline.errors import UserError
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import losses, sigmoid
from tests.support import TOWERS, copy_run, metrics_of, run_predict, run_stage, served

MARKUP = "<img src=x onerror=alert(1)> $\\frac$ & 東京"
ROWS, TEST_ROWS = 6000, 600


def make_log():
    random = np.random.default_rng(0)
    item, site, price = random.integers(0, 12, ROWS), random.integers(0, 4, ROWS), random.random(ROWS)
    seen = [random.integers(0, 12, size).tolist() for size in random.integers(0, 5, ROWS)]
    is_repeat = np.array([one in row for one, row in zip(item, seen, strict=True)])
    click = random.random(ROWS) < sigmoid(3 * is_repeat + 2 * ((item + site) % 2) + price - 2.5)
    user = pa.array(
        np.where(np.arange(ROWS) % 4, np.arange(ROWS) % 7, 100 + np.arange(ROWS)), mask=np.arange(ROWS) % 4 == 1
    )
    text = pa.array(list(random.standard_normal((ROWS, 3))), mask=np.arange(ROWS) % 9 == 0)
    return pa.table(
        {"item": item, "site": site, "seen": seen, MARKUP: price, "user": user, "text": text, "click": click}
    )


LOG = make_log()
DATA = "data.label=click", "data.sequences=[seen]", "data.crosses=[[item,site]]", "data.intersections=[[item,seen]]"


@pytest.fixture(scope="module")
def run(shared_ray, tmp_path_factory):
    pq.write_table(LOG[:-TEST_ROWS], path := tmp_path_factory.mktemp("every") / "log.parquet")
    pq.write_table(LOG[-TEST_ROWS:], test := path.with_name("test.parquet"))
    towers = f"towers=[{','.join(TOWERS)}]", "+towers.mine._target_=tests.plugin.Shallow"
    pairs = "towers.din.pairs=[[item,seen]]", "towers.can.pairs=[[item,seen],[item,site]]"
    return run_stage(
        "fit",
        path.with_name("run"),
        f"data.train={path}",
        f"data.test={test}",
        *DATA,
        "data.shared=[[item,seen]]",
        *towers,
        *pairs,
        "train.epochs=2",
    )


@pytest.fixture(scope="module")
def model(run):
    return load_model(run.model)


@pytest.mark.parametrize("name", [*TOWERS, "mine"])
def test_a_tower_learns_and_its_export_scores_as_it_did(run, model, name, monkeypatch):
    trained = pq.read_table(run.tower(name).folder / "logits" / "test")
    monkeypatch.setattr("pipeline.serving.model.SCORING_ROWS", 128)
    monkeypatch.setattr(model, "combiner", Combiner({name: 1.0}, 0.0))
    np.testing.assert_allclose(model.logits(LOG[-TEST_ROWS:]), trained["logit"], atol=1e-4)
    # Without the crosses, a linear model could reach 0.6.
    assert metrics_of(run.folder)[name]["test"]["auc"] > 0.72


def test_each_tower_in_onnx_scores_unseen_missing_and_empty_values_as_it_does_here(run, model, tmp_path):
    graph = onnx.load(path := export(run.model, tmp_path))
    graph.graph.output.extend(onnx.ValueInfoProto(name=f"afnplus/{name}/logit") for name in model.combiner.weights)
    onnx.save(graph, path)
    odd = {"item": [99, None, 99], "site": [None, 7, 0], "seen": [[], None, [99, None, 99, 3]], "user": [None, -5, 1]}
    odd |= {MARKUP: [None, -1e300, 1e300], "text": [None, [], [1.0, None, 1e30]]}
    batches = odd, LOG[:300].to_pydict(), {name: cells[:1] for name, cells in odd.items()}
    offset = run.model_manifest().logit_offset
    for rows, outputs in zip(batches, served(path, *batches), strict=True):
        assert outputs["probability"] == pytest.approx(model.predict(rows), abs=1e-5)
        for name, logits in model.tower_logits(rows).items():
            assert sigmoid(np.add(outputs[f"afnplus/{name}/logit"], offset)) == pytest.approx(
                sigmoid(logits), abs=1e-5
            ), name


def test_an_item_and_its_history_have_one_table_and_one_vocabulary(run, model):
    features = {feature.column: feature for feature in model.encoder.schema.features}
    assert features["item"].table == features["seen"].table
    assert len(list((run.model / "towers" / "din").glob("table-*"))) == len(model.encoder.fields) - 1
    assert len(list((run.model / "encoders").glob("field-*"))) == len(model.encoder.fields) - 1


def test_a_context_scores_as_if_each_row_had_it(model):
    candidates, context = LOG[:40].select(["item", MARKUP]), LOG[7:8].drop_columns(["item", MARKUP]).to_pylist()[0]
    expected = model.predict([row | context for row in candidates.to_pylist()])
    for rows in (candidates, candidates.to_pydict(), candidates.to_pylist(), candidates.to_pandas()):
        assert model.predict(rows, context=context) == pytest.approx(expected, abs=1e-6)
    assert model.predict([{}, {}], context=LOG[:1].to_pylist()[0]) == pytest.approx([*model.predict(LOG[:1])] * 2)
    assert model.predict([], context=context).shape == (0,)
    with pytest.raises(UserError, match="'item' is both in the rows and in the context"):
        model.predict(candidates, context=context | {"item": 1})
    with pytest.raises(UserError, match="'text' holds vectors of 3 numbers, and one of 2"):
        model.predict(candidates, context=context | {"text": [0.5, 0.5]})


def test_importance_is_what_shuffling_a_raw_column_costs_the_blend(run, model):
    rows, found = LOG[-TEST_ROWS:], json.loads(run.findings.read_text())["importance"]["columns"]
    labels, order = rows["click"].to_numpy(), np.random.default_rng(0).permutation(TEST_ROWS)
    assert sorted(one["column"] for one in found) == sorted(model.columns)
    for one in found:
        moved = rows.drop_columns(one["column"]).append_column(one["column"], rows[one["column"]].take(order))
        rise = (losses(model.logits(moved), labels) - losses(model.logits(rows), labels)).mean()
        assert one["logloss"] == pytest.approx(rise, abs=0.01 + 5 * one["logloss_error"])
    assert {one["column"] for one in found[:3]} == {"item", "site", "seen"}


def test_predict_makes_the_crosses_from_the_raw_columns(run, model, tmp_path):
    assert sorted(model.columns) == sorted(LOG.column_names[:-1])
    joined = ["|".join(map(str, row)) for row in LOG["seen"].to_pylist()]
    vectors = [None if row is None else str(row) for row in LOG["text"].to_pylist()]
    csv.write_csv(LOG.set_column(2, "seen", [joined]).set_column(5, "text", [vectors]), tmp_path / "new.csv")
    run_predict(f"model={run.model}", f"input={tmp_path}/new.csv", f"output={tmp_path}/out")
    assert pq.read_table(tmp_path / "out")["probability"].to_numpy() == pytest.approx(model.predict(LOG), abs=1e-6)


def test_the_report_keeps_names_as_text_and_loads_nothing(run):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(run.report.read_text(encoding="utf-8"))
    assert not {"img", "script", "link", "iframe"} & {tag for tag, _ in tags}
    assert all(pairs.get("xlink:href", "#").startswith("#") and "src" not in pairs for _, pairs in tags)
    assert MARKUP in texts
    assert any(text.startswith(MARKUP[:12]) and text != MARKUP for text in texts)
    assert set(TOWERS) <= set(texts)


def test_the_report_has_each_fields_kind_and_gaps(run):
    fields = {(one["column"], one["kind"]): one for one in json.loads(run.findings.read_text())["fields"]}
    assert {("seen", "categorical sequence"), ("item&seen", "categorical list"), (MARKUP, "numeric")} <= fields.keys()
    assert fields["item*site", "categorical"]["table_rows"] == 1 + 12 * 4
    user = fields["user", "categorical"]
    assert (user["null_rate"], user["unseen_rate"]) == pytest.approx((0.25, 0.25), abs=0.04)
    assert fields["seen", "categorical sequence"]["null_rate"] == pytest.approx(0.2, abs=0.03)


def test_a_tower_that_does_not_suit_the_data_is_refused_before_training(run, tmp_path):
    with pytest.raises(UserError, match=r"towers\.din: pairs names 'sean'.* Did you mean 'seen'"):
        run_stage("train", copy_run(run, tmp_path), "towers=[din]", "towers.din.pairs=[[item,sean]]")


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.crosses=[[item,sight]]", r"no column 'sight' \(data.crosses\)"),
        ("data.crosses=[[item,click]]", "'click', which is no feature: it is the label"),
        ("data.crosses=[[item,site],[site,item]]", "repeats a column or an earlier entry"),
        ("data.crosses=[[seen,again]]", "at most one column of a cross may be a list"),
        ("data.intersections=[[item,price]]", "column 'price' is of the kind 'numeric'"),
        ("data.crosses=[[item,text]]", "'text', which holds vectors"),
        ("data.shared=[[item,text]]", "data.shared names 'text', which holds vectors"),
        ("data.shared=[[item,seen],[item,again]]", "data.shared holds 'item' more than once"),
        ("data.crosses=[[item,user]]", r"would make a column 'item\*user', and the files have one"),
    ],
)
def test_a_cross_that_cannot_be_made_is_refused(tmp_path, override, message):
    log = LOG.rename_columns({MARKUP: "price"}).append_column("again", LOG["seen"])
    pq.write_table(log.append_column("item*user", LOG["site"]), tmp_path / "log.parquet")
    with pytest.raises(UserError, match=message):
        run_stage("prepare", tmp_path / "run", f"data.train={tmp_path}/log.parquet", "data.label=click", override)
