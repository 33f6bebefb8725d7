import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.dataset.synthetic import SHAPES
from pipeline.evaluation.crosses import analyse
from pipeline.models.afn import AFN
from tests.support import SMALL_RUN, copy_run, metrics_of, run_stage


@pytest.fixture(scope="module")
def findings(fitted):
    return json.loads(fitted.findings.read_text())


@pytest.mark.usefixtures("standing_worker")
def test_the_strongest_crosses_name_the_planted_fields(tmp_path):
    """With the defaults: in the shared run's four short epochs, AFN learns only one of the two."""
    run = run_stage("fit", tmp_path, "towers=[afn]")
    first, second, third, *_ = json.loads(run.findings.read_text())["towers"]["afn"]["afn"]["crosses"]
    assert {frozenset(one["columns"]) for one in (first, second)} == set(map(frozenset, SHAPES["small"].crosses))
    assert second["effect"] > 1.5 * third["effect"]
    assert " \N{MULTIPLICATION SIGN} ".join(first["columns"]) in run.report.read_text(encoding="utf-8")


def test_the_curves_agree_with_the_metrics(fitted, findings):
    assert findings["metrics"] == metrics_of(fitted.folder)
    for name, curves in findings["test_curves"].items():
        roc, calibration, test = curves["roc"], curves["calibration"], findings["metrics"][name]["test"]
        assert np.trapezoid(roc["true_positive_rate"], roc["false_positive_rate"]) == pytest.approx(
            test["auc"], abs=1e-3
        )
        assert sum(calibration["predicted"]) / sum(calibration["observed"]) == pytest.approx(
            test["calibration"], abs=0.01
        )
    assert all(len(epoch["snapshot"]["cross_orders"]) == 5 for epoch in findings["towers"]["afn"]["epochs"])


def test_a_run_that_died_before_its_report_gets_it_from_the_same_command(fitted, findings, tmp_path):
    (copy_run(fitted, tmp_path) / "report.json").unlink()
    assert json.loads(run_stage("fit", tmp_path / "run", *SMALL_RUN).findings.read_text()) == findings | {"name": "run"}


@pytest.fixture
def tower():
    torch.manual_seed(0)
    tower = AFN(4, 1, 0.01, 3, True, [], 0.0).eval().requires_grad_(False)
    tower.field_norm.running_var.copy_(torch.tensor([4, 0.25, 1, 1e-4]))
    tower.field_norm.weight.copy_(torch.tensor([1, 2, 1, 1]))
    return tower


def test_exponents_are_the_powers_of_the_embeddings_at_unit_variance(tower):
    logs = 0.01 * torch.randn(2, 4, 1)
    deviations = (tower.field_norm.running_var + tower.field_norm.eps).sqrt()
    before, after = tower.log_layer.crosses(tower.normed_logs(logs, torch.ones(2, 4)))[..., 0].log()
    torch.testing.assert_close(after - before, tower.exponents() @ ((logs[1] - logs[0])[:, 0] / deviations))


def test_crosses_and_neurons_rank_by_their_effect_and_not_by_their_exponents(tower):
    tower.log_layer.orders.copy_(torch.tensor([[0, 0, 0.6, 0.6], [0.5, 0.25, 0, 0], [0, 0, 0, 0]]))
    tower.log_layer.weight.copy_(torch.tensor([0.01, 1, 1]).view(3, 1, 1))
    embeddings = torch.randn(4000, 4, 1).sign() * tower.field_norm.running_var.sqrt()[:, None]
    found = analyse(tower, embeddings, torch.ones(4000, 4), list("abcd"))

    assert [neuron["neuron"] for neuron in found["neurons"]] == [1, 0, 2]
    assert found["neurons"][1]["order"] > found["neurons"][0]["order"]
    assert {one["column"] for one in found["neurons"][0]["columns"] if one["share"] > 0.01} == {"a", "b"}
    assert [cross["columns"] for cross in found["crosses"][:2]] == [["a", "b"], ["c", "d"]]
    # For signs s and t, exp(s / 2 + t / 2) holds s t sinh(1 / 2) ** 2.
    assert found["crosses"][0]["effect"] == pytest.approx(np.sinh(0.5) ** 2, rel=0.05)


def test_the_search_for_crosses_grows_no_faster_than_the_columns_and_tells_its_progress():
    operations = {}
    for count in (100, 400):
        torch.manual_seed(0)
        wide, shares, names = AFN(count, 2, 0.01, 3, True, [4], 0.0).eval(), [], list(map(str, range(count)))
        with FlopCounterMode(display=False) as counter:
            analyse(wide, torch.randn(16, count, 2), torch.ones(16, count), names, shares.append)
        assert shares == sorted(shares)
        assert shares[-1] == 1
        operations[count] = counter.get_total_flops()
    assert operations[400] < 4 * operations[100]


def test_the_slices_add_up_to_the_held_out_rows(findings):
    test = findings["metrics"]["ensemble"]["test"]
    [valid_day, test_day] = findings["by_day"]
    assert (valid_day["day"], valid_day["split"], test_day["day"]) == ("2026-03-09", "valid", "2026-03-10")
    assert (test_day["rows"], test_day["auc"]) == (test["rows"], pytest.approx(test["auc"]))
    seen, unseen = (part for part in findings["by_ids"] if part["column"] == "user")
    assert (seen["ids"], seen["rows"] + unseen["rows"]) == ("seen", test["rows"])
    assert seen["rows"] * seen["logloss"] + unseen["rows"] * unseen["logloss"] == pytest.approx(
        test["rows"] * test["logloss"]
    )
