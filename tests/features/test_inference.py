import numpy as np
import pytest

from pipeline.dataset.synthetic import generate_chunk
from pipeline.errors import UserError
from pipeline.evaluation.metrics import sigmoid
from tests.features.fitting import encode, fit

ROWS = 20_000


def kinds(*arguments, **options):
    inferred = fit(*arguments, **options)[1]
    return {name: verdict.kind if verdict.fields else verdict.description for name, verdict in inferred.items()}


@pytest.mark.parametrize("blocks", [1, 4])
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["a", "a", "b", "b"], "categorical"),
        ([1.0, 1.0, None, None], "categorical"),
        ([True, True, False, False], "categorical"),
        ([0.5, 1.0, 2.0, None], "numeric"),
        (["0.5", "1", "2", ""], "numeric"),
        ([f"{whole}.5" for whole in range(20)] + ["unknown"] * 20, "numeric"),
        (["4.1", "4.10"] * 20 + ["beta"], "categorical"),
        ([*range(100)] * 2 + [12.5], "categorical"),
        (["1.2", "1.2", "1.2.1", "1.2.2"], "categorical"),
        (["2026-03-07 14:00", "2026-03-08T15:00:00Z", "0000-00-00 00:00:00", ""], "timestamp"),
        (["2026-03-07", "2026-03-07", "never", "never"], "categorical"),
        ([1, 2, 3, 4], "unique per row"),
        (["a", "b", "c", "d"], "unique per row"),
        (["x"] * 4, "constant"),
        ([0.5] * 4, "constant"),
        ([None] * 4, "always missing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_inference(cells, kind, blocks):
    assert kinds({"x": cells}, blocks=blocks) == {"x": kind}


def test_settings_overrule_the_inference():
    columns = {name: [1, 1, 2, 3] for name in "abcde"} | {"f": [0.5, 0.5, 1.5, 1.5], "g": [0, 10**9, 2 * 10**9, 0]}
    overrides = (
        "numeric=[a] buckets=[b] hashed=[c] lists=[d] sequences=[e] categorical=[f] timestamps=[g] time_format=s"
    )
    found = kinds(columns, *(f"data.{override}" for override in overrides.split()))
    assert list(found.values()) == ["numeric", "buckets", "hashed", "list", "sequence", "categorical", "timestamp"]


@pytest.mark.parametrize("seed", range(3))
def test_whole_numbers_are_read_as_numbers_too_where_their_order_tells(seed):
    random = np.random.default_rng(seed)
    user, count, micros = random.integers(0, 500, ROWS), random.zipf(1.4, ROWS), random.uniform(1e8, 9e8, ROWS)
    logits = random.standard_normal(500)[user] + np.log(count).clip(max=4) / 3 + np.log(micros) - 22
    labels = random.random(ROWS) < sigmoid(logits)
    columns = {"user": user, "count": count, "micros": micros.astype(int), "noise": random.integers(0, 5000, ROWS)}
    # A log that was saved in the order of its labels.
    columns["serial"] = np.argsort(np.argsort(labels + random.random(ROWS)))
    columns["epoch"] = 1_772_892_000_000 + 50_000 * columns["serial"]
    assert kinds(columns, labels=labels, blocks=3) == {
        "user": "categorical",
        "count": "categorical and numeric",
        "micros": "numeric",
        "noise": "categorical",
        "serial": "unique per row",
        "epoch": "unique per row",
    }


@pytest.mark.parametrize("seed", range(5))
def test_ids_in_order_of_frequency_are_not_taken_for_counts(seed):
    log = generate_chunk("small", ROWS, seed, 0)
    assert set(kinds(log.select(["user", "ad", "site"]), labels=log["click"].to_numpy()).values()) == {"categorical"}


@pytest.mark.parametrize("cell", ["1,5", "1,234.5", "1.234,5", "1 234", "$3.50", "12 €", "45%", "(3.5)", "\u22123"])
@pytest.mark.parametrize("others", ["2", "2.5"])
def test_numbers_gone_wrong_are_refused_unless_declared_ids(cell, others):
    columns = {"price": [others] * 30 + [cell]}
    with pytest.raises(UserError, match="log: Column 'price' looks numeric, but holds") as caught:
        fit(columns, blocks=2)
    assert repr(cell) in str(caught.value)
    assert kinds(columns, "data.categorical=[price]") == {"price": "categorical"}


@pytest.mark.parametrize("cell", ["3/7/2026 14:00", "07.03.2026", "2026/03/07", "7-Mar-26", "March 7, 2026"])
def test_dates_as_spreadsheets_save_them_are_not_taken_for_ids(cell):
    with pytest.raises(UserError, match=f"'seen' looks like dates, but holds '{cell}'.*data.time_format"):
        fit({"seen": [cell, None] * 5})


def test_stray_text_among_fractions_counts_as_missing_and_is_named():
    encoder, inferred = fit({"price": [f"{whole}.5" for whole in range(40)] + ["#DIV/0!", "?"]}, blocks=2)
    assert "2 cells of text such as '#DIV/0!'" in inferred["price"].description
    assert encode(encoder, {"price": ["free", None, "2"]}).ids.tolist() == [[0, 0, 1]]
    with pytest.raises(UserError, match="holds '1,5'"):
        encode(encoder, {"price": ["1,5"]})


def test_too_many_ids_are_hashed_and_unique_ones_still_set_aside():
    random = np.random.default_rng(0)
    columns = {"user": random.integers(0, 30_000, ROWS), "ad": random.integers(0, 1000, ROWS), "request": range(ROWS)}
    encoder, _ = fit(columns, "data.hash_above=1000")
    assert kinds(columns, "data.hash_above=1000") == {
        "user": "hashed",
        "ad": "categorical",
        "request": "unique per row",
    }
    assert encoder.fields[0].counts.tolist() == np.bincount(encode(encoder, columns).ids[0], minlength=4000).tolist()


def test_a_column_that_gives_the_label_away_is_found_and_a_good_feature_is_not():
    random = np.random.default_rng(0)
    strong = random.standard_normal(ROWS)
    labels = random.random(ROWS) < sigmoid(3 * strong - 6)
    leaks = {
        "copy": np.where(labels ^ (random.random(ROWS) < 0.001), "yes", "no"),
        "dwell": labels * random.exponential(size=ROWS),
        "events": [["view", "click"] if label else ["view"] for label in labels],
        "click id": [f"c{row}" if label else None for row, label in enumerate(labels)],
        "click time": [f"2026-03-07 {row % 24:02}:00" if label else None for row, label in enumerate(labels)],
        "long view": labels & (random.random(ROWS) < 0.7),
        "bought": labels & (random.random(ROWS) < 0.1),
        "revenue": (labels & (random.random(ROWS) < 0.1)) * random.exponential(size=ROWS),
        "bounced": ~labels & (random.random(ROWS) < 0.5),
    }
    honest = {"strong": strong, "sparse": random.integers(0, 15_000, ROWS), "small": random.integers(0, 1500, ROWS)}
    _, inferred = fit(
        leaks | honest | {"tags": [[1, row % 3] for row in range(ROWS)]}, "data.lists=[events,tags]", labels=labels
    )
    assert [name for name, verdict in inferred.items() if verdict.gives_label_away] == list(leaks)


def test_an_ad_format_that_is_hardly_ever_clicked_gives_nothing_away():
    random = np.random.default_rng(0)
    formats = random.choice(3, 100_000, p=[0.4, 0.3, 0.3])
    labels = random.random(100_000) < np.array([0.0004, 0.01, 0.08])[formats]
    assert not fit({"format": formats}, labels=labels)[1]["format"].gives_label_away


def test_durations_and_counts_are_numbers_even_where_clicks_do_not_follow_them():
    random = np.random.default_rng(0)
    skewed, even = random.lognormal(6, 1.5, ROWS).astype(int), random.integers(0, 3000, ROWS)
    assert kinds({"followers": skewed, "duration_ms": even, "shop_id": skewed, "shop": even}) == {
        "followers": "categorical and numeric",
        "duration_ms": "categorical and numeric",
        "shop_id": "categorical",
        "shop": "categorical",
    }
