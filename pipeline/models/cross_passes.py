"""The passes over one tile of the logarithmic layer's crosses, in torch. `triton_passes` fuses the same ones.

logs are [rows, dim, fields], orders [tile, fields] and crosses [rows, dim * tile].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.models.log_layer import MAX_EXPONENT
from pipeline.models.products import product

# exp2 takes half the time of exp.
LOG2_E = math.log2(math.e)


def crosses(orders: Tensor, logs: Tensor) -> Tensor:
    """In full precision: exp would magnify an exponent's rounding error."""
    exponents = product(logs.flatten(0, 1), orders.T * LOG2_E).reshape(len(logs), logs.shape[1] * len(orders))
    return exponents.clamp_(-MAX_EXPONENT * LOG2_E, MAX_EXPONENT * LOG2_E).exp2_()


def centre(orders: Tensor, logs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The crosses less their neuron's mean, in `dtype`; and each neuron's mean and variance.

    Centring first keeps a nearly constant neuron's variance, and its signal in bf16.
    """
    centred, dim = crosses(orders, logs), logs.shape[1]
    mean = _neuron_means(centred, dim)
    centred -= mean.repeat(dim)
    return centred.to(dtype), mean, _neuron_means(centred.square(), dim)


def pull_back(orders: Tensor, logs: Tensor, centred: Tensor, d_centred: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `orders` and `logs`. It may overwrite `centred`.

    `terms` holds each neuron's slope and offset in BatchNorm's backward pass, and its mean.
    """
    slopes, offsets, means = terms.to(centred.dtype).repeat(1, logs.shape[1])
    # exp's backward pass multiplies by the cross itself. Added to a bf16 gradient before that, BatchNorm's small
    # correction would be rounded away.
    correction, whole = torch.addcmul(offsets, centred, slopes), centred.add_(means)
    d_exponents = correction.mul_(whole).addcmul_(d_centred, whole).reshape(-1, len(orders))
    return product(logs.flatten(0, 1).T, d_exponents).T, product(d_exponents, orders).reshape(logs.shape)


def _neuron_means(crosses: Tensor, dim: int) -> Tensor:
    return crosses.mean(0).view(dim, -1).mean(0)


class Passes(NamedTuple):
    centre: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, Tensor, Tensor]]
    pull_back: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


TORCH_PASSES = Passes(centre, pull_back)
