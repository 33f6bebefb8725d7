"""Products of pairs of fields. Pairs i < j come in the order (0, 1), (0, 2), ..., (1, 2), ..."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def pair_indices(vectors: Tensor) -> Tensor:
    """[rows, fields, ...] -> [2, pairs]"""
    return torch.triu_indices(vectors.shape[1], vectors.shape[1], 1, device=vectors.device)


def pair_sides(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, fields, dim] -> v_i and v_j, each [pairs, dim, rows]. With the rows last, every loop is a long one."""
    first, second = pair_indices(vectors)
    by_field = vectors.flatten(1).T.contiguous().unflatten(0, vectors.shape[1:])
    return by_field.index_select(0, first), by_field.index_select(0, second)


def summed_products(vectors: Tensor) -> Tensor:
    """The sum over pairs of v_i * v_j, in linear time: [rows, fields, dim] -> [rows, dim]."""
    return _SummedProducts.apply(vectors)


class _SummedProducts(torch.autograd.Function):
    """Autograd would make five passes over the vectors for a gradient that is the sum of the others."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        total = vectors.sum(1, keepdim=True)
        ctx.save_for_backward(vectors, total)
        return (total.squeeze(1).square() - (vectors * vectors).sum(1)) / 2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        vectors, total = ctx.saved_tensors
        return (total - vectors).mul_(gradients[0][:, None])
