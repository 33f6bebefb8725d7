import pkgutil
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import batch_norm

from pipeline import models
from pipeline.models.afn import AFN
from pipeline.models.dnn import DNN
from pipeline.models.ops.folding import folded
from pipeline.models.ops.tuning import tuned


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("log_tables", "bound"), [(True, 1.5), (False, None)])
def test_afn_follows_its_equations(log_tables, bound):
    tower = AFN(4, 3, 0.01, 5, log_tables, [], 0.0, bound).double()
    rows, values = torch.randn(20, 4, 3).double(), torch.rand(20, 4).double() + 0.001
    rows[0, 0, 0] = 0

    positive = rows.exp() if log_tables else rows.abs().clamp(min=1e-4)
    normed = batch_norm((positive * values[..., None]).log(), None, None, training=True)
    normed = (normed.clamp(-bound, bound) if bound else normed).exp()
    crosses = torch.stack([(normed ** orders[:, None]).prod(1) for orders in tower.log_layer.orders], dim=1)
    expected = batch_norm(crosses, None, None, training=True).flatten(1) @ tower.log_layer.weight.flatten()
    torch.testing.assert_close(tower(rows, values), expected)


def test_a_number_that_hardly_varied_in_training_cannot_run_away_later():
    tower, rows = AFN(4, 3, 0.01, 5, True, [8], 0.0), 0.01 * torch.randn(200, 4, 3)
    for _ in range(100):
        usual = tower(rows, 1 - 0.01 * torch.rand(200, 4))
    assert tower.eval()(rows, torch.full((200, 4), 0.001)).abs().max() < 20 * usual.abs().max()


@pytest.mark.parametrize("hidden", [[], [8], [8, 4]])
@pytest.mark.parametrize("kind", ["afn", "dnn"])
def test_logits_keep_full_precision_under_bf16(kind, hidden):
    tower = AFN(4, 3, 0.01, 5, True, hidden, 0.1) if kind == "afn" else DNN(4, 3, 0.01, hidden, 0.1)
    with torch.autocast("cpu", torch.bfloat16):
        logits = tuned(tower)(torch.randn(20, 4, 3), torch.ones(20, 4))
    logits.sum().backward()

    assert (logits.shape, logits.dtype) == ((20,), torch.float32)
    assert not torch.equal(logits, logits.bfloat16().float())
    assert all(weights.grad.isfinite().all() for weights in tower.parameters() if weights.requires_grad)


class OwnDNN(DNN):
    pass


@pytest.mark.parametrize("hidden", [[], [8, 4]])
@pytest.mark.parametrize("kind", [AFN, DNN, OwnDNN])
def test_folding_changes_no_score_and_spares_a_tower_of_the_users(kind, hidden):
    tower = (AFN(4, 3, 0.01, 40, True, hidden, 0.1) if kind is AFN else kind(4, 3, 0.01, hidden, 0.1)).double()
    inputs = torch.randn(20, 4, 3).double(), torch.rand(20, 4).double()
    for weights in tower.parameters():
        weights.data.normal_(0.1, 0.3)
    tower(*inputs)
    expected, layers = tower.eval()(*inputs), len(tower.mlp)
    folded(tower, torch.float64)

    torch.testing.assert_close(tower(*inputs), expected)
    assert (len(tower.mlp) < layers) == (bool(hidden) and kind is not OwnDNN)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_rate_of_every_column_and_keeps_the_mean(rate):
    dropout, ones = tuned(torch.nn.Dropout(rate)), torch.ones(50_001, 4)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(dropout.eval()(ones), ones)


def test_models_import_with_torch_alone():
    absent = ["ray", "torchrec", "hydra", "pyarrow", "pydantic", "fsspec", "upath", "safetensors", "pandas"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import "
    script += ", ".join(module.name for module in pkgutil.walk_packages(models.__path__, "pipeline.models."))
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
