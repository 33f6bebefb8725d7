"""The logarithmic layer as training and scoring run it: a few neurons at a time.

BatchNorm has one channel per neuron, so a tile of neurons yields its own exact statistics while it
is still in cache. The normalisation is folded into the following weight, and the two sums that its
backward pass needs come out of that weight's gradient. Only the centred crosses are ever stored.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pipeline.models.log_layer import MAX_EXPONENT, LogLayer
from pipeline.models.products import product, product_dtype

# Crosses per tile: on a CPU, what a last-level cache holds; a GPU wants few, large launches.
TILE_ELEMENTS = {"cpu": 2**22, "cuda": 2**28}


class TiledLogLayer(LogLayer):
    def forward(self, logs: Tensor) -> Tensor:
        # Without hidden layers the output is the logit, which needs full precision.
        dtype = product_dtype(logs) if self.weight.shape[2] > 1 else logs.dtype
        with torch.autocast(logs.device.type, enabled=False):
            if not self.norm.training:
                return self._score(logs, dtype)
            norm = self.norm
            outputs, mean, variance = _TrainingPass.apply(
                logs, self.orders, norm.weight, norm.bias, self.weight, norm.eps, dtype
            )
            self._track(mean, variance, logs.shape[0] * logs.shape[1])
            return outputs

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        norm: Any = self.norm
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1

    def _score(self, logs: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(logs)
        norm: Any = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        outputs = (norm.bias @ self.weight.sum(1)).repeat(len(logs), 1)
        for tile in _tiles(logs, len(scale)):
            centred = _crosses(self.orders[tile], logs).sub_(norm.running_mean[tile].repeat(logs.shape[1]))
            outputs += product(centred.to(dtype), _fold(self.weight[tile], scale[tile], dtype))
        return outputs


def _tiles(logs: Tensor, neurons: int) -> list[slice]:
    rows, dim, _ = logs.shape
    size = max(TILE_ELEMENTS[logs.device.type] // max(rows * dim, 1) // 16, 1) * 16
    return [slice(start, start + size) for start in range(0, neurons, size)]


def _crosses(orders: Tensor, logs: Tensor) -> Tensor:
    """[rows, dim * tile], in full precision: exp would magnify an exponent's rounding error."""
    exponents = product(logs.flatten(0, 1), orders.T).view(len(logs), logs.shape[1] * len(orders))
    return exponents.clamp_(-MAX_EXPONENT, MAX_EXPONENT).exp_()


def _neuron_means(crosses: Tensor, dim: int) -> Tensor:
    return crosses.mean(0).view(dim, -1).mean(0)


def _fold(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """[dim * tile, outputs]: the weight with BatchNorm's scale in it."""
    tile, dim, outputs = weight.shape
    folded = weight.new_empty(dim, tile, outputs, dtype=dtype)
    return torch.mul(weight.transpose(0, 1), scale[:, None], out=folded).flatten(0, 1)


class _TrainingPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logs: Tensor, orders: Tensor, gain: Tensor, shift: Tensor, weight: Tensor,
        eps: float, dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        rows, dim, _ = logs.shape
        mean, variance = torch.empty_like(gain), torch.empty_like(gain)
        weight_sums = weight.sum(1)
        outputs = (shift @ weight_sums).repeat(rows, 1)
        kept = []
        for tile in _tiles(logs, len(orders)):
            crosses = _crosses(orders[tile], logs)
            mean[tile] = _neuron_means(crosses, dim)
            # Centring first keeps a nearly constant neuron's variance, and its signal in bf16.
            crosses -= mean[tile].repeat(dim)
            centred = crosses.to(dtype, copy=True)
            variance[tile] = _neuron_means(crosses.square_(), dim)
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
        low_logs, low_orders = logs.flatten(0, 1).to(dtype), orders.to(dtype)
        d_logs, d_orders = torch.zeros_like(logs.flatten(0, 1)), torch.empty_like(orders)
        d_gain, d_shift, d_weight = torch.empty_like(gain), weight_sums @ d_total, torch.empty_like(weight)
        scale = gain * inverse_std
        offset = -scale * d_shift / (dim * rows)
        for tile, centred, folded in zip(_tiles(logs, len(orders)), kept[::2], kept[1::2], strict=True):
            d_folded = product(centred.T, d_outputs).to(weight.dtype).unflatten(0, (dim, -1)).transpose(0, 1)
            d_gain[tile] = (d_folded * weight[tile]).sum((1, 2)) * inverse_std[tile]
            from_shift = shift[tile, None, None] * d_total
            torch.addcmul(from_shift, d_folded, scale[tile, None, None], out=d_weight[tile])

            # BatchNorm's backward pass, then exp's, which multiplies by the cross itself.
            slope = -scale[tile] * inverse_std[tile] * d_gain[tile] / (dim * rows)
            slopes, offsets, means = torch.stack([slope, offset[tile], mean[tile]]).to(dtype).repeat(1, dim)
            d_crosses = product(d_outputs, folded.T).addcmul_(centred, slopes).add_(offsets)
            d_exponents = d_crosses.mul_(centred.add_(means)).view(rows * dim, -1)
            d_orders[tile] = product(low_logs.T, d_exponents).T
            d_logs += product(d_exponents, low_orders[tile])
        return d_logs.view_as(logs), d_orders, d_gain, d_shift, d_weight, None, None
