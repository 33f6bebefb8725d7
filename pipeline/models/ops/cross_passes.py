"""The passes over the logarithmic layer's crosses, in torch. `triton_passes` fuses the same ones.

logs are [rows, dim, fields] and orders [neurons, fields]. A cross is held as its excess over 1, in
[rows, dim * neurons]. BatchNorm has centred the logs, so 1 is each neuron's geometric mean, and the excess keeps
a nearly constant neuron's variance, and its signal in bf16.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.models.log_layer import MAX_EXPONENT
from pipeline.models.ops.products import Factor, product

# exp2 takes half the time of exp.
LOG2_E = math.log2(math.e)
BOUND = MAX_EXPONENT * LOG2_E
# On a CPU, elementwise work wants a tile that stays in the cores' own caches, and a product one that fits the
# shared cache. A GPU wants few, large launches.
SMALL_TILE_BYTES = {"cpu": 3 * 2**20, "cuda": 2**30}
LARGE_TILE_BYTES = {"cpu": 2**24, "cuda": 2**30}


def tiles(limits: dict[str, int], row_bytes: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each tensor, in parts of nearly equal size."""
    rows = len(tensors[0])
    count = min(math.ceil(rows * row_bytes / limits[tensors[0].device.type]), rows)
    return zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True) if count > 1 else iter([tensors])


def exponent_factor(orders: Tensor) -> Factor:
    return Factor(orders.T * LOG2_E)


def find_excess(orders: Factor, logs: Tensor, dtype: torch.dtype, sums: Tensor | None = None) -> Tensor:
    """Adds each neuron's sum and sum of squares to `sums`. exp would magnify bf16's rounding, so that comes last."""
    (rows, dim, _), neurons = logs.shape, orders.matrix.shape[1]
    if sums is None and rows * dim * neurons * logs.itemsize <= SMALL_TILE_BYTES[logs.device.type]:
        return _excess(orders, logs.flatten(0, 1)).to(dtype).view(rows, dim * neurons)
    excess = logs.new_empty(rows * dim, neurons, dtype=dtype)
    for some_logs, stored in tiles(SMALL_TILE_BYTES, neurons * logs.itemsize, logs.flatten(0, 1), excess):
        stored.copy_(exact := _excess(orders, some_logs))
        if sums is not None:
            sums += torch.stack([exact.sum(0), exact.mul_(exact).sum(0)])
    return excess.view(rows, dim * neurons)


def _excess(orders: Factor, logs: Tensor) -> Tensor:
    # oneDNN could clamp inside the product, but would turn NaN into a number.
    return orders.product(logs).clamp_(-BOUND, BOUND).exp2_().sub_(1)


def push_forward(orders: Tensor, logs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The excess in `dtype`; and [2, neurons], its sums and sums of squares."""
    sums = orders.new_zeros(2, len(orders))
    return find_excess(exponent_factor(orders), logs, dtype, sums), sums


def pull_back(
    orders: Tensor, logs: Tensor, excess: Tensor, d_outputs: Tensor, folded: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `orders` and `logs`. `terms` is each neuron's slope and offset in BatchNorm's backward pass."""
    slopes, offsets = terms.to(excess.dtype).repeat(1, logs.shape[1])
    by_folded, by_orders = Factor(folded.T), Factor(orders.to(excess.dtype))
    d_orders, d_logs = orders.new_zeros(orders.T.shape), torch.empty_like(logs)
    row_bytes, low_logs = excess.shape[1] * excess.itemsize, logs.to(excess.dtype)
    for some, d_some, some_logs, d_some_logs in tiles(LARGE_TILE_BYTES, row_bytes, excess, d_outputs, low_logs, d_logs):
        # BatchNorm's small correction joins inside the product. Added to a rounded gradient, it would be lost.
        d_crosses = by_folded.product_with_line(d_some, some, slopes, offsets)
        d_exponents = d_crosses.addcmul_(d_crosses, some).view(-1, len(orders))
        d_orders += product(some_logs.flatten(0, 1).T, d_exponents)
        d_some_logs.copy_(by_orders.product(d_exponents).view(some_logs.shape))
        # The next tile takes this one's memory.
        del d_crosses, d_exponents
    return d_orders.T, d_logs


class Passes(NamedTuple):
    push_forward: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, Tensor]]
    pull_back: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


TORCH_PASSES = Passes(push_forward, pull_back)
