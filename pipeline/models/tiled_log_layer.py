"""The logarithmic layer as training and scoring run it: a few neurons at a time.

BatchNorm has one channel per neuron, so a tile of neurons yields its own exact statistics while it
is still in cache. The normalisation is folded into the following weight, and the two sums that its
backward pass needs come out of that weight's gradient. Only the centred crosses are ever stored.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pipeline.models.cross_passes import TORCH_PASSES, Passes, crosses
from pipeline.models.log_layer import LogLayer
from pipeline.models.products import product, product_dtype

# Crosses per tile: on a CPU, what a last-level cache holds; a GPU wants few, large launches.
TILE_ELEMENTS = {"cpu": 2**22, "cuda": 2**28}


class TiledLogLayer(LogLayer):
    passes = TORCH_PASSES

    def forward(self, logs: Tensor) -> Tensor:
        norm, asked = self.norm, product_dtype(logs)
        with torch.autocast(logs.device.type, enabled=False):
            if not norm.training:
                return (
                    super().forward(logs) if torch.is_grad_enabled() else FoldedLogLayer(self, len(logs), asked)(logs)
                )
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


def use_passes(tower: nn.Module, passes: Passes) -> None:
    for layer in tower.modules():
        if isinstance(layer, TiledLogLayer):
            layer.passes = passes


class FoldedLogLayer(nn.Module):
    """Scores as the layer does now, in tiles that suit batches of `rows`."""

    def __init__(self, layer: LogLayer, rows: int, dtype: torch.dtype) -> None:
        super().__init__()
        norm: Any = layer.norm
        weight, scale = layer.weight, norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.bias, dim, dtype = norm.bias @ weight.sum(1), weight.shape[1], _dtype(layer, dtype)
        self.tiles = [
            (layer.orders[tile], norm.running_mean[tile].repeat(dim), _fold(weight[tile], scale[tile], dtype))
            for tile in _tiles(rows, weight)
        ]

    def forward(self, logs: Tensor) -> Tensor:
        outputs = self.bias.repeat(len(logs), 1)
        with torch.autocast(logs.device.type, enabled=False):
            for orders, means, folded in self.tiles:
                outputs += product(crosses(orders, logs).sub_(means).to(folded.dtype), folded)
        return outputs


def _dtype(layer: LogLayer, asked: torch.dtype) -> torch.dtype:
    """Without hidden layers the output is the logit, which needs full precision."""
    return asked if layer.weight.shape[2] > 1 else layer.weight.dtype


def _tiles(rows: int, weight: Tensor) -> list[slice]:
    neurons, dim, _ = weight.shape
    size = max(TILE_ELEMENTS[weight.device.type] // max(rows * dim, 1) // 16, 1) * 16
    return [slice(start, start + size) for start in range(0, neurons, size)]


def _fold(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """[dim * tile, outputs]: the weight with BatchNorm's scale in it."""
    tile, dim, outputs = weight.shape
    folded = weight.new_empty(dim, tile, outputs, dtype=dtype)
    return torch.mul(weight.transpose(0, 1), scale[:, None], out=folded).flatten(0, 1)


class _TrainingPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logs: Tensor, orders: Tensor, gain: Tensor, shift: Tensor, weight: Tensor,
        eps: float, dtype: torch.dtype, passes: Passes,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        rows, ctx.passes = len(logs), passes
        mean, variance = torch.empty_like(gain), torch.empty_like(gain)
        weight_sums = weight.sum(1)
        outputs = (shift @ weight_sums).repeat(rows, 1)
        kept = []
        for tile in _tiles(rows, weight):
            centred, mean[tile], variance[tile] = passes.centre(orders[tile], logs, dtype)
            folded = _fold(weight[tile], gain[tile] * (variance[tile] + eps).rsqrt(), dtype)
            outputs += product(centred, folded)
            kept += [centred, folded]
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(logs, orders, gain, shift, weight, weight_sums, mean, inverse_std, *kept)
        ctx.mark_non_differentiable(mean, variance)
        return outputs, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logs, orders, gain, shift, weight, weight_sums, mean, inverse_std, *kept = ctx.saved_tensors
        rows, dim, _ = logs.shape
        dtype = kept[0].dtype
        d_outputs, d_total = gradients[0].to(dtype).contiguous(), gradients[0].sum(0)
        low_logs, low_orders = logs.to(dtype), orders.to(dtype)
        d_logs, d_orders = None, torch.empty_like(orders)
        d_gain, d_shift, d_weight = torch.empty_like(gain), weight_sums @ d_total, torch.empty_like(weight)
        scale = gain * inverse_std
        offset = -scale * d_shift / (dim * rows)
        for tile, centred, folded in zip(_tiles(rows, weight), kept[::2], kept[1::2], strict=True):
            d_folded = product(centred.T, d_outputs).to(weight.dtype).unflatten(0, (dim, -1)).transpose(0, 1)
            d_gain[tile] = (d_folded * weight[tile]).sum((1, 2)) * inverse_std[tile]
            from_shift = shift[tile, None, None] * d_total
            torch.addcmul(from_shift, d_folded, scale[tile, None, None], out=d_weight[tile])

            slope = -scale[tile] * inverse_std[tile] * d_gain[tile] / (dim * rows)
            terms = torch.stack([slope, offset[tile], mean[tile]])
            d_centred = product(d_outputs, folded.T)
            d_orders[tile], from_tile = ctx.passes.pull_back(low_orders[tile], low_logs, centred, d_centred, terms)
            d_logs = from_tile.to(logs.dtype) if d_logs is None else d_logs.add_(from_tile)
        return d_logs, d_orders, d_gain, d_shift, d_weight, None, None, None
