"""Replacing a tower's plain layers by forms that compute the same, faster, from the same weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pipeline.models.can import Grouping
from pipeline.models.layers import Hidden
from pipeline.models.log_layer import LogLayer
from pipeline.models.ops.cross_passes import TORCH_PASSES, Passes
from pipeline.models.ops.products import linear
from pipeline.models.ops.tiled_log_layer import TiledLogLayer


class _Dropout(nn.Dropout):
    """On a CPU it cuts four draws from each random word."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or self.inplace or not input.is_cpu:
            return super().forward(input)
        words = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        threshold = round(self.p * 2**16) - 2**15
        return input * draws.float().ge_(threshold).mul_(1 / (1 - self.p)).to(input.dtype)


class _PReLU(nn.PReLU):
    """torch's backward pass is not vectorised on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.requires_grad and self.num_parameters == 1:
            return _Leaky.apply(input, self.weight)
        return super().forward(input)


class _Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, slope)
        return nn.functional.leaky_relu(inputs, slope.item())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        inputs, slope = ctx.saved_tensors
        d_slope = inputs.clamp(max=0).mul_(gradients[0]).sum(dtype=slope.dtype)
        return torch.ops.aten.leaky_relu_backward(gradients[0], inputs, slope.item(), False), d_slope[None]


class _Hidden(Hidden):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight)


class _Grouping(Grouping):
    """Groups of the lists' mean length, whose padding at most doubles the work."""

    def forward(self, owners: Tensor, rows: int) -> tuple[Tensor, Tensor, int]:
        size = max(-(-len(owners) // max(rows, 1)), 1)
        lengths = owners.new_zeros(rows).index_add(0, owners, torch.ones_like(owners))
        padding = -lengths % size
        slots = torch.arange(len(owners), device=owners.device) + (padding.cumsum(0) - padding)[owners]
        groups = (len(owners) + rows * (size - 1)) // size
        return slots, owners.new_zeros(groups).scatter(0, slots // size, owners), size


TUNED: dict[type, type] = {
    nn.Dropout: _Dropout,
    nn.PReLU: _PReLU,
    Hidden: _Hidden,
    Grouping: _Grouping,
    LogLayer: TiledLogLayer,
}


def tuned[Module: nn.Module](tower: Module, passes: Passes = TORCH_PASSES) -> Module:
    """In place. The result need not pass `torch.export`."""
    for layer in tower.modules():
        layer.__class__ = TUNED.get(type(layer), type(layer))
        if isinstance(layer, TiledLogLayer):
            layer.passes = passes
    return tower
