"""The logarithmic layer as training and scoring run it: a few neurons at a time.

BatchNorm has one channel per neuron, so a tile of neurons yields its own exact statistics while it
is still in cache. The normalisation is folded into the following weight, and the two sums that its
backward pass needs come out of that weight's gradient. Only the centred crosses are ever stored.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.models.log_layer import MAX_EXPONENT, LogLayer
from pipeline.models.products import product, product_dtype

# Crosses per tile: on a CPU, what a last-level cache holds; a GPU wants few, large launches.
TILE_ELEMENTS = {"cpu": 2**21, "cuda": 2**28}


class TiledLogLayer(LogLayer):
    def forward(self, logs: Tensor) -> Tensor:
        # Without hidden layers the output is the logit, which needs full precision.
        dtype = product_dtype(logs) if len(self.bias) > 1 else logs.dtype
        with torch.autocast(logs.device.type, enabled=False):
            if not self.norm.training:
                return self._score(logs, dtype)
            norm = self.norm
            outputs, mean, variance = _TrainingPass.apply(
                logs, self.orders, norm.weight, norm.bias, self.weight, norm.eps, dtype
            )
            self._track(mean, variance, logs[0].numel())
            return outputs + self.bias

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
        outputs = (norm.bias @ self.weight.sum(1) + self.bias)[:, None].repeat(1, logs.shape[2])
        for tile in _tiles(logs, len(scale)):
            centred = _crosses(self.orders[tile], logs).sub_(norm.running_mean[tile, None])
            folded = _fold(self.weight[tile], scale[tile], dtype)
            outputs += product(folded.T, centred.to(dtype).view(len(folded), logs.shape[2]))
        return outputs.T.contiguous()


def _tiles(logs: Tensor, neurons: int) -> list[slice]:
    size = max(TILE_ELEMENTS[logs.device.type] // max(logs[0].numel(), 1) // 16, 1) * 16
    return [slice(start, start + size) for start in range(0, neurons, size)]


def _crosses(orders: Tensor, logs: Tensor) -> Tensor:
    """[tile, dim * rows], in full precision: exp would magnify an exponent's rounding error."""
    return product(orders, logs.flatten(1)).clamp_(-MAX_EXPONENT, MAX_EXPONENT).exp_()


def _fold(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """[tile * dim, outputs]: the weight with BatchNorm's scale in it."""
    return (weight * scale[:, None, None]).flatten(0, 1).to(dtype)


class _TrainingPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logs: Tensor, orders: Tensor, gain: Tensor, shift: Tensor, weight: Tensor,
        eps: float, dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        _, dim, rows = logs.shape
        mean, variance = torch.empty_like(gain), torch.empty_like(gain)
        weight_sums = weight.sum(1)
        outputs = (shift @ weight_sums)[:, None].repeat(1, rows)
        kept = []
        for tile in _tiles(logs, len(orders)):
            crosses = _crosses(orders[tile], logs)
            torch.mean(crosses, 1, out=mean[tile])
            # Centring first keeps a nearly constant neuron's variance, and its signal in bf16.
            centred = crosses.sub_(mean[tile, None])
            variance[tile] = torch.linalg.vector_norm(centred, dim=1).square() / (dim * rows)
            centred = centred.to(dtype)
            folded = _fold(weight[tile], gain[tile] * (variance[tile] + eps).rsqrt(), dtype)
            outputs += product(folded.T, centred.view(-1, rows))
            kept += [centred, folded]
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(logs, orders, gain, shift, weight, weight_sums, mean, inverse_std, *kept)
        ctx.mark_non_differentiable(mean, variance)
        return outputs.T.contiguous(), mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logs, orders, gain, shift, weight, weight_sums, mean, inverse_std, *kept = ctx.saved_tensors
        _, dim, rows = logs.shape
        dtype = kept[0].dtype
        d_outputs, d_total = gradients[0].to(dtype).contiguous(), gradients[0].sum(0)
        low_logs, low_orders = logs.flatten(1).to(dtype), orders.to(dtype)
        d_logs, d_orders = torch.zeros_like(logs.flatten(1)), torch.empty_like(orders)
        d_gain, d_shift, d_weight = torch.empty_like(gain), weight_sums @ d_total, torch.empty_like(weight)
        scale = gain * inverse_std
        offset = (-scale * d_shift / (dim * rows)).to(dtype)
        for tile, centred, folded in zip(_tiles(logs, len(orders)), kept[::2], kept[1::2], strict=True):
            d_folded = product(centred.view(-1, rows), d_outputs).to(weight.dtype).view_as(weight[tile])
            d_gain[tile] = (d_folded * weight[tile]).sum((1, 2)) * inverse_std[tile]
            from_shift = shift[tile, None, None] * d_total
            torch.addcmul(from_shift, d_folded, scale[tile, None, None], out=d_weight[tile])

            # BatchNorm's backward pass, then exp's, which multiplies by the cross itself.
            slope = -scale[tile] * inverse_std[tile] * d_gain[tile] / (dim * rows)
            d_crosses = product(folded, d_outputs.T).view_as(centred)
            d_crosses.addcmul_(centred, slope[:, None].to(dtype)).add_(offset[tile, None])
            d_exponents = d_crosses.mul_(centred + mean[tile, None].to(dtype))
            d_orders[tile] = product(d_exponents, low_logs.T)
            d_logs += product(low_orders[tile].T, d_exponents)
        return d_logs.view_as(logs), d_orders, d_gain, d_shift, d_weight, None, None
