"""The logarithmic layer as training and scoring run it: in tiles that stay in cache, with BatchNorm folded away.

The normalisation is folded into the following weight, and the two sums that its backward pass needs come out of
that weight's gradient. The crosses are stored once.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pipeline.models.layers import without_autocast
from pipeline.models.log_layer import LogLayer
from pipeline.models.ops.cross_passes import LARGE_TILE_BYTES, TORCH_PASSES, Passes, exponent_factor, find_excess, tiles
from pipeline.models.ops.products import Factor, product, product_dtype


class TiledLogLayer(LogLayer):
    passes = TORCH_PASSES

    def forward(self, logs: Tensor) -> Tensor:
        norm, asked = self.norm, product_dtype(logs)
        with without_autocast(logs):
            if not norm.training:
                return super().forward(logs) if torch.is_grad_enabled() else FoldedLogLayer(self, asked)(logs)
            outputs, mean, variance = _TrainingPass.apply(
                logs, self.orders, norm.weight, norm.bias, self.weight, norm.eps, _dtype(self, asked), self.passes
            )
            self._track(mean, variance, logs.shape[0] * logs.shape[1])
            return outputs

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        norm: Any = self.norm
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1


class FoldedLogLayer(nn.Module):
    """Scores as the layer does now."""

    def __init__(self, layer: LogLayer, dtype: torch.dtype) -> None:
        super().__init__()
        norm: Any = layer.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.orders = exponent_factor(layer.orders)
        self.folded = Factor(_fold(layer.weight, scale, _dtype(layer, dtype)))
        self.bias = (norm.bias - scale * (norm.running_mean - 1)) @ layer.weight.sum(1)

    def forward(self, logs: Tensor) -> Tensor:
        matrix = self.folded.matrix
        with without_autocast(logs):
            outputs = [
                self.bias + self.folded.product(find_excess(self.orders, some, matrix.dtype))
                for [some] in tiles(LARGE_TILE_BYTES, matrix.shape[0] * matrix.itemsize, logs)
            ]
        return torch.cat(outputs) if outputs[1:] else outputs[0]


def _dtype(layer: LogLayer, asked: torch.dtype) -> torch.dtype:
    """Without hidden layers the output is the logit, which needs full precision."""
    return asked if layer.weight.shape[2] > 1 else layer.weight.dtype


def _fold(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """[dim * neurons, outputs]: the weight with BatchNorm's scale in it."""
    neurons, dim, outputs = weight.shape
    folded = weight.new_empty(dim, neurons, outputs, dtype=dtype)
    return torch.mul(weight.transpose(0, 1), scale[:, None], out=folded).flatten(0, 1)


class _TrainingPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logs: Tensor, orders: Tensor, gain: Tensor, shift: Tensor, weight: Tensor,
        eps: float, dtype: torch.dtype, passes: Passes,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        excess, sums = passes.push_forward(orders, logs, dtype)
        mean, mean_square = sums / (logs.shape[0] * logs.shape[1])
        variance = (mean_square - mean.square()).clamp_(min=0)
        inverse_std = (variance + eps).rsqrt()
        scale = gain * inverse_std
        folded, bias, weight_sums = _fold(weight, scale, dtype), shift - scale * mean, weight.sum(1)
        ctx.save_for_backward(logs, orders, weight, weight_sums, excess, folded, mean, inverse_std, scale, bias)
        ctx.passes, whole_mean = passes, mean + 1
        ctx.mark_non_differentiable(whole_mean, variance)
        return product(excess, folded) + bias @ weight_sums, whole_mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logs, orders, weight, weight_sums, excess, folded, mean, inverse_std, scale, bias = ctx.saved_tensors
        rows, dim, _ = logs.shape
        d_outputs, d_total = gradients[0].to(excess.dtype).contiguous(), gradients[0].sum(0)
        d_weight = torch.empty_like(weight)
        d_weight.transpose(0, 1).copy_(product(excess.T, d_outputs).unflatten(0, (dim, -1)))
        d_shift = weight_sums @ d_total
        d_gain = (torch.einsum("nko,nko->n", d_weight, weight) - mean * d_shift) * inverse_std
        d_weight.mul_(scale[:, None, None]).add_(bias[:, None, None] * d_total)

        slope = -scale * inverse_std * d_gain / (dim * rows)
        terms = torch.stack([slope, -scale * d_shift / (dim * rows) - slope * mean])
        d_orders, d_logs = ctx.passes.pull_back(orders, logs, excess, d_outputs, folded, terms)
        return d_logs, d_orders, d_gain, d_shift, d_weight, None, None, None
