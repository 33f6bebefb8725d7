"""Outputs and gradients on a device, against the plain forms in float64."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.steps import Shape, make_afn, make_batch
from pipeline import models
from pipeline.models.ops.cross_passes import Passes
from pipeline.models.ops.tuning import tuned
from pipeline.models.schema import Feature, Schema, Table
from pipeline.models.tower import FROM_DATA, Items, Tower, build_tower

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-2}
COLUMNS = "seen", "item", "user", "site", "hour"
SCHEMA = Schema([Feature(name, "id" if field else "list", Table(field, 2)) for field, name in enumerate(COLUMNS)])
# A value for any tower's settings.
SMALL = {
    **dict.fromkeys(["embedding_dim", "attention_dim", "feed_dim", "log_neurons"], 4),
    **dict.fromkeys(["init_std", "gain", "linear_gain", "unit_gain"], 0.7),
    **dict.fromkeys(["order", "orders", "cross_layers", "reduction", "rank", "experts"], 3),
    **dict.fromkeys(["hidden", "maps", "unit", "expert_hidden", "levels"], (8, 4)),
    **{"dropout": 0.0, "log_tables": True, "log_bound": 4.0, "independence": "order", "pairs": [["item", "seen"]]},
}


class Finding(NamedTuple):
    what: str
    error: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed


def afn_findings(shape: Shape, passes: Passes, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    ours, exact = make_afn(shape).to(device), make_afn(shape, is_plain=True).to(device, torch.float64)
    tuned(ours, passes)
    for tower in (ours, exact):
        # Rounding would switch some ReLUs, and that would drown every other error.
        tower.mlp = nn.Sequential(*(nn.SiLU() if isinstance(layer, nn.ReLU) else layer for layer in tower.mlp))
        # Away from BatchNorm's start, at which a fault in its backward pass could hide.
        tower.log_layer.norm.weight.data.copy_(torch.linspace(0.5, 1.5, shape.neurons))
        tower.log_layer.norm.bias.data.copy_(torch.linspace(-1, 1, shape.neurons))
    embeddings, values, _ = make_batch(shape, device)
    logs = exact.normed_logs(embeddings.double(), values.double()).detach().float()
    expected = _results(exact.log_layer, [logs.double()])
    yield Finding("the layer", _error(_results(ours.log_layer, [logs], dtype), expected), TOLERANCES[dtype])
    expected = _pooled(_results(exact, [embeddings.double(), values.double()]))
    error = _error(_pooled(_results(ours, [embeddings, values], dtype)), expected)
    yield Finding("the tower", error, 2 * TOLERANCES[dtype])


def tower_findings(device: torch.device, low: torch.dtype) -> Iterator[Finding]:
    """Every tower's results on the device and on the CPU, and its logits under autocast."""
    torch.manual_seed(0)
    for kind in _tower_classes():
        names = [name for name in inspect.signature(kind).parameters if name not in FROM_DATA]
        settings = {"_target_": f"{kind.__module__}.{kind.__name__}"} | {name: SMALL[name] for name in names}
        tower, rows = tuned(build_tower(settings, SCHEMA)).double(), 200
        embeddings = torch.randn(rows, len(COLUMNS), tower.embedding_dim, dtype=torch.float64)
        inputs = [embeddings, torch.rand(rows, len(COLUMNS), dtype=torch.float64).clamp(min=0.1)]
        for field, width in tower.itemised.items():
            owners = torch.arange(rows).repeat_interleave(torch.randint(1, 6 if field == 0 else 2, (rows,)))
            inputs += [torch.randn(len(owners), width, dtype=torch.float64), owners]
        expected = [result.to(device) for result in _results(tower, inputs)]
        inputs = [part.to(device) for part in inputs]
        error = _error(_results(tower.to(device), inputs), expected)
        yield Finding(f"{kind.__name__} in float64", error, TOLERANCES[torch.float64])
        logits, *_ = _results(tower.float(), [x.float() if x.is_floating_point() else x for x in inputs], low)
        yield Finding(f"{kind.__name__}'s logits in {low}", _error([logits], expected[:1]), 5 * TOLERANCES[low])


def waits_for_the_gpu(step: Callable[[], None]) -> bool:
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _tower_classes() -> Iterator[type[Tower]]:
    for name in (module.name for module in pkgutil.iter_modules(models.__path__, "pipeline.models.")):
        for _, kind in inspect.getmembers(import_module(name), inspect.isclass):
            if issubclass(kind, Tower) and kind.__module__ == name and not name.endswith((".tower", ".bases")):
                yield kind


def _results(module: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
    """The output, and the gradients of the first input and of the weights. Inputs after the second pair into Items."""
    first, *rest = inputs[0].detach().requires_grad_(), *inputs[1:]
    with torch.autocast(first.device.type, dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
        output = module(first, *rest[:1], *map(Items, rest[1::2], rest[2::2]))
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)
    wanted = [first, *(weights for weights in module.parameters() if weights.requires_grad)]
    return [output.detach(), *torch.autograd.grad(output, wanted, upstream)]


def _pooled(results: Sequence[Tensor]) -> list[Tensor]:
    """With the weights' gradients as one: some of them are little more than rounding noise."""
    return [*results[:2], torch.cat([gradient.flatten() for gradient in results[2:]])]


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst relative one. A gradient that is zero in exact arithmetic is held against the largest instead."""
    errors = torch.stack([(one.double() - other).norm() for one, other in zip(actual, expected, strict=True)])
    sizes = torch.stack([one.norm() for one in expected])
    return (errors / sizes.where(sizes > 1e-9 * sizes.max(), sizes.max())).max().item()
