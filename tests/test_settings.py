import re

import pytest

from pipeline.daily.plan import lineage
from pipeline.dataset.manifest import Prepared, WarmStart
from pipeline.dataset.shards import Shard
from pipeline.errors import UserError
from pipeline.models.dnn import DNN
from pipeline.settings.data import DataSettings
from pipeline.settings.fingerprints import effective_tower
from pipeline.training.recipe import Recipe
from tests.support import settings


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("train.epochs=0", "train.epochs=0"),
        ("train.epochs=many", "train.epochs=many"),
        ("train.epochs=1.5", "train.epochs=1.5"),
        ("train.epochs=true", "train.epochs=True"),
        ("train.learning_rate=nan", "train.learning_rate=nan"),
        ("train.precision=fp8", "train.precision=fp8"),
        ("+train.momentum=1", "no setting train.momentum"),
        ("cluster.triton=true", "needs cluster.gpus=true"),
        ("cluster.workers=-1", "cluster.workers=-1"),
        ("cluster.workers=4 train.batch_size=4", "train.batch_size"),
        ("towers.afn.log_neurons=0", "towers.afn.log_neurons=0"),
        ("towers.afn.hidden=[8,0]", "towers.afn.hidden.1=0"),
        ("towers.dnn.dropout=1", "towers.dnn.dropout=1"),
        ("+towers.dnn.dropot=1", "no setting towers.dnn.dropot. Did you mean 'dropout'?"),
        ("towers.dnn._target_=os.system", "towers.dnn._target_"),
        ("towers=[]", "towers"),
        ("data.train=a.csv", "data.label"),
        ("data.label=click", "data.train"),
        ("data.numeric=[a] data.ignore=[a]", "'a' is in both data.numeric and data.ignore"),
        ("data.hashed=[a] data.buckets=[a]", "'a' is in both data.hashed and data.buckets"),
        ("data.train=a.csv data.label=y data.group=y", "'y' is in both data.label and data.group"),
        ("data.columns=[a,b,a]", "'a' more than once"),
        ("data.negative_rate=0", "data.negative_rate=0"),
        ("data.time_format=seconds", "data.time_format is one of"),
        ("data.delimiter=ab", "data.delimiter=ab"),
    ],
)
def test_a_bad_setting_is_named(overrides, named):
    with pytest.raises(UserError, match=re.escape(named)):
        settings(*overrides.split())


@pytest.mark.parametrize(
    "url",
    [
        "s3://AKIA:top/secret@bucket/a",
        "s3://AKIA:/secret@b/a",
        "s3://AKIA:12/secret@b/a",
        "https://secret@host/a",
        "ftp://me@work:p@secret@host/a",
        "https://host/a.csv?v=1&X-Amz-Signature=secret",
    ],
)
@pytest.mark.parametrize("key", ["data.train", "data.root", "run.dir"])
def test_a_url_with_credentials_is_refused_without_repeating_them(url, key):
    with pytest.raises(UserError, match="holds credentials") as caught:
        settings("data=frappe", "data.root=here", f"{key}='{url}'")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["s3://b/dt=1/a@2.csv", "abfs://box@account/a", "hdfs://host:8020/me@work/day_?"])
def test_other_urls_pass(url):
    assert settings(f"data.train='{url}'", "data.label=y").data.train == url


def test_the_paper_preset_has_the_papers_form_and_sizes():
    paper = settings("preset=paper", "data=frappe", "data.root=anywhere")
    afn = paper.towers["afn"]
    assert (afn["embedding_dim"], afn["log_neurons"], afn["hidden"], afn["log_tables"]) == (10, 600, [400] * 3, False)
    assert (afn["log_bound"], paper.train.unseen_rate, paper.data.past_rates) == (None, 0, False)
    assert (paper.train.batch_size, paper.train.learning_rate) == (4096, 0.001)


def test_the_paper_preset_works_with_any_data_and_towers():
    paper = settings("preset=paper", "data.train=a.csv", "data.label=y", "towers=[afn]", "towers.afn.dropout=0.3")
    assert list(paper.towers) == ["afn"]
    assert (paper.towers["afn"]["log_neurons"], paper.towers["afn"]["dropout"]) == (1500, 0.3)


@pytest.mark.parametrize(("rows", "batch", "l2"), [(50, 128, 0.15), (200_000, 2048, 0.15), (50_000_000, 4096, 1e-5)])
def test_defaults_follow_the_data(rows, batch, l2):
    recipe = Recipe(settings(), "afn", Prepared(features=[], shards={"train": [Shard("only", rows)]}))
    assert (recipe.batch_size, recipe.table_l2) == (batch, pytest.approx(l2, rel=0.1))


@pytest.mark.parametrize(("overrides", "l2"), [((), 0.15), (("train.table_l2=0.2",), 0.2)])
def test_a_warm_start_takes_one_pass_and_averages_evenly(overrides, l2):
    shards, start = {"train": [Shard("only", 50_000)]}, WarmStart("", 1, 100)
    recipe = Recipe(settings(*overrides), "afn", Prepared(features=[], shards=shards, warm_start=start))
    assert (recipe.epochs, recipe.average_power, recipe.table_l2) == (1, 1, l2)


def test_a_new_setting_restarts_a_daily_model_only_once_it_leaves_its_default():
    class Later(DataSettings):
        pictures: list[str] = []  # noqa: RUF012

    today = settings()
    later = [
        today.model_copy(update={"data": Later(**today.data.model_dump(), pictures=given)}) for given in ([], ["a"])
    ]
    assert [lineage(one) == lineage(today) for one in later] == [True, False]


def test_a_new_setting_of_a_built_in_tower_counts_only_once_it_leaves_its_default(monkeypatch):
    today = settings().towers["dnn"]
    monkeypatch.setattr(DNN, "__init__", lambda self, heads=1, **others: None)
    assert [effective_tower(today | {"heads": heads}) == today for heads in (1, 2)] == [True, False]
