"""A training step on tensors without data. Reading a value, or leaving a tensor on the host, fails here."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pipeline.models.embedding import FeatureEmbedding
from pipeline.models.ops import cross_passes
from pipeline.models.ops.tuning import tuned
from pipeline.models.tower import build_tower
from tests.models.test_embedding import SCHEMA
from tests.support import TOWERS, settings

ROWS, ITEMS = 64, 150
PAIRS = {"din": ["towers.din.pairs=[[item,seen]]"], "can": ["towers.can.pairs=[[item,seen],[item,user]]"]}


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_step_stays_on_the_device(name, device, monkeypatch):
    """Autograd needs a real GPU, so the backward pass runs on `meta`, which has no autocast to turn off."""
    if device == "meta":
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
        for tiles in (cross_passes.SMALL_TILE_BYTES, cross_passes.LARGE_TILE_BYTES):
            monkeypatch.setitem(tiles, "meta", tiles["cuda"])
    chosen = settings(f"towers=[{name}]", *PAIRS.get(name, [])).towers[name]
    tower = tuned(build_tower(chosen, SCHEMA))
    modules = torch.nn.ModuleList([tower, FeatureEmbedding(SCHEMA, tower)])
    with FakeTensorMode():
        for module in modules.modules():
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                is_weights = isinstance(tensor, torch.nn.Parameter)
                setattr(module, key, torch.nn.Parameter(fake, tensor.requires_grad) if is_weights else fake)
        singles = torch.empty(ROWS, len(SCHEMA.pooled), tower.embedding_dim, device=device, requires_grad=True)
        whole = {
            field: torch.empty(ITEMS if field in SCHEMA.lists else ROWS, tower.table_dim(field), device=device)
            for field in modules[1].whole_fields
        }
        lengths, numbers = torch.empty(ROWS, dtype=torch.int32, device=device), torch.empty(ROWS, 1, device=device)
        logits = tower(*modules[1](singles, whole, [lengths], numbers))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.empty(ROWS, device=device))
        trained = [weights for weights in tower.parameters() if weights.requires_grad]
        if device == "meta":
            loss.backward()
            assert all(tensor.grad.device.type == device for tensor in [singles, *trained])
        else:
            for weights in trained:
                weights.grad = torch.empty_like(weights)
            torch.optim.Adam(trained, fused=True).step()
            with torch.no_grad():
                logits = tower.eval()(*modules[1](singles, whole, [lengths], numbers))
    assert (logits.shape, logits.device.type) == ((ROWS,), device)
