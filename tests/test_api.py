"""`pipeline.fit` and `pipeline.export`, as a script calls them."""

import html
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import ray.data
from hydra import compose, initialize_config_module

import pipeline
from pipeline.errors import UserError
from tests.daily_log import day_rows

pytestmark = pytest.mark.usefixtures("undrawn")

README = Path(__file__).parents[1] / "README.md"
QUICK = ["towers=[lr]", "train.epochs=1"]
BEFORE = """
import logging, os, signal, subprocess, sys
logging.basicConfig()
def state():
    return dict(os.environ), logging.root.level, list(logging.root.handlers), signal.getsignal(15), sys.stderr
before = state()
"""
AFTER = """
import ray
assert state() == before
assert abs(probabilities - result.model.predict(frame)).max() < 1e-5
node = ray.get_runtime_context().get_node_id()
try:
    pipeline.fit(frame.assign(click=1), "click")
except pipeline.errors.UserError as error:
    print(error)
assert node == ray.get_runtime_context().get_node_id() and state() == before
ray.shutdown()
"""


def test_the_readmes_frame_becomes_a_model_and_an_onnx_score_and_the_process_stays_as_it_was(tmp_path):
    [snippet] = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    pq.write_table(day_rows(1, 600).drop_columns("tags"), tmp_path / "clicks.parquet")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    command = [sys.executable, "-c", BEFORE + snippet + AFTER]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("", 0)
    assert re.search("valid AUC.*ensemble.*model.onnx.*holds one class only", done.stdout, re.DOTALL)


@pytest.mark.usefixtures("standing_worker")
def test_every_kind_of_table_trains_one_model_on_a_running_ray(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pq.write_table(table := day_rows(1, 600), "a b,c.parquet")
    frames = table.to_pandas().assign(note=[[1], 2] * 300), pl.from_arrow(table), ray.data.from_arrow(table)
    with initialize_config_module("conf"):
        first = pipeline.fit(Path("a b,c.parquet"), "click", QUICK)
        assert compose("fit").seed == 0
    for frame in frames:
        result = pipeline.fit(frame, "click", QUICK + ["data.ignore=[note]"] * isinstance(frame, pd.DataFrame))
        assert result.model.predict(table) == pytest.approx(first.model.predict(table), abs=1e-6)
    assert pipeline.fit(frames[1], "click", QUICK).metrics == first.metrics
    assert "already finished" in capsys.readouterr().out
    assert html.escape((result.folder / "report.html").read_text()) in result._repr_html_()


@pytest.mark.parametrize(
    ("train", "overrides", "message"),
    [
        (pd.DataFrame(), ["train.epoch=1"], "There is no setting train.epoch. Did you mean 'epochs'"),
        (pd.DataFrame(), ["train.epochs=0"], "train.epochs=0 is not valid"),
        (pd.DataFrame(), "train.epochs=1", "overrides is a list"),
        (pd.DataFrame({"a": [1], "clicks": [1]}), [], "has no column 'click'"),
        (42, [], "Give an Arrow table or stream.* not int"),
    ],
)
def test_a_mistake_raises_user_error(tmp_path, monkeypatch, train, overrides, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        pipeline.fit(train, "click", overrides)
    assert not list(tmp_path.rglob("*.parquet"))
