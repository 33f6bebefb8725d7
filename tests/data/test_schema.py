import numpy as np
import pyarrow as pa
import pytest

from pipeline.data.encoders import UNSEEN_ROW, VALUE_FLOOR, Encoder
from pipeline.data.profile import KeyCounts, Profile, profile_block
from pipeline.data.schema import check_unambiguous, fit_encoder
from pipeline.data.splits import SplitRule
from pipeline.errors import UserError
from pipeline.storage import locate
from tests.support import settings


def fit(columns, *overrides, blocks=1):
    data = settings("data.train=unused", "data.label=y", *overrides).data
    table = pa.table(columns)
    table = table.append_column("y", pa.array(np.arange(len(table)) % 2))
    profile = Profile()
    for rows in np.array_split(np.arange(len(table)), blocks):
        profile.merge(profile_block(rows, table.take(rows), SplitRule((1, 0, 0), 0), data))
    check_unambiguous(profile)
    return fit_encoder(profile, data)


def test_inference():
    _, schema = fit(
        {
            "text": ["a", "a", "b", "b"],
            "whole": [1.0, 1.0, None, None],
            "flag": [True, True, False, False],
            "price": [0.5, 1.0, 2.0, None],
            "price as text": ["0.5", "1", "2", ""],
            "version": ["1.2", "1.2", "1.2.1", "1.2.1"],
            "request": [1, 2, 3, 4],
            "constant": ["x"] * 4,
            "empty": [None] * 4,
            "tags": [[1], [2], [], None],
        }
    )
    assert [kind for _, kind, _ in schema] == ["categorical"] * 3 + ["numeric"] * 2 + ["categorical"] + [
        "set aside"
    ] * 4


def test_lists_of_columns_overrule_the_inference():
    _, schema = fit(
        {"count": [1, 2, 3, 4], "bid": [0.5, 0.5, 1.5, 1.5]}, "data.numeric=[count]", "data.categorical=[bid]"
    )
    assert [kind for _, kind, _ in schema] == ["numeric", "categorical"]


@pytest.mark.parametrize("cells", [["1,5", "2"] * 10, ["1.5"] * 19 + ["#DIV/0!"]], ids=["decimal commas", "stray text"])
def test_numbers_gone_wrong_are_refused_unless_declared_ids(cells):
    with pytest.raises(UserError, match=r"'price' looks numeric, but holds '(1,5|#DIV/0!)'"):
        fit({"price": cells}, blocks=2)
    assert fit({"price": cells}, "data.categorical=[price]")[1][0][1] == "categorical"


def test_whole_numbers_followed_by_text_are_ids():
    assert fit({"ad": ["1", "2"] * 50 + ["house"]}, blocks=2)[1][0][1] == "categorical"


def test_rare_and_unseen_ids_share_a_row_and_missing_has_its_own():
    encoder, _ = fit({"ad": ["a", "a", "a", None, None, "rare"]}, blocks=3)
    ids, _ = encoder.encode(pa.table({"ad": ["rare", "new", "a", None]}))
    assert ids[:2, 0].tolist() == [UNSEEN_ROW, UNSEEN_ROW]
    assert encoder.fields[0].counts[ids[:, 0]].tolist() == [1, 1, 3, 2]


def test_numeric_values_keep_their_order_and_stay_positive_and_finite():
    training = np.append(np.random.default_rng(0).standard_normal(50_000), [np.inf, -np.inf, 1e308, np.nan])
    encoder, _ = fit({"x": training}, blocks=4)
    probes = [-np.inf, -1e308, -1.0, -1e-3, 0.0, 1.0, 1e308, np.inf, None]
    ids, values = encoder.encode(pa.table({"x": probes}))

    assert ids[:, 0].tolist() == [1] * 8 + [0]
    assert (np.diff(values[:-1, 0]) >= 0).all()
    assert values.min() >= VALUE_FLOOR
    assert values.max() <= 1
    assert values[[2, 4, 5], 0] == pytest.approx([0.159, 0.5, 0.841], abs=0.01)


def test_the_fit_does_not_depend_on_blocks_and_survives_saving(tmp_path):
    random = np.random.default_rng(0)
    columns = {"x": random.random(40_000), "ad": random.zipf(1.3, 40_000)}
    fit(columns, blocks=7)[0].save(locate(str(tmp_path)))
    reloaded = Encoder.load(locate(str(tmp_path))).encode(pa.table(columns))
    np.testing.assert_equal(reloaded, fit(columns)[0].encode(pa.table(columns)))


def test_counting_keeps_frequent_ids_in_bounded_memory():
    total = KeyCounts(capacity=100)
    for block in range(200):
        keys = np.append([1, 2], 1000 * (block + 1) + np.arange(50))
        total.merge(KeyCounts(100, [(keys, np.append([5, 3], np.ones(50, int)))]))
        assert sum(len(keys) for keys, _ in total.pieces) < 500
    np.testing.assert_equal(total.most_frequent(2), ([1, 2], [1000, 600]))
