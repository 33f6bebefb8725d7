"""Products of pairs of fields. Pairs i < j come in the order (0, 1), (0, 2), ..., (1, 2), ..."""

import torch
from torch import Tensor


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def pair_indices(vectors: Tensor) -> Tensor:
    """[rows, fields, ...] -> [2, pairs]"""
    return torch.triu_indices(vectors.shape[1], vectors.shape[1], 1, device=vectors.device)


def pair_sides(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, fields, dim] -> v_i and v_j, each [rows, pairs, dim]."""
    first, second = pair_indices(vectors)
    return vectors.index_select(1, first), vectors.index_select(1, second)


def summed_products(vectors: Tensor) -> Tensor:
    """The sum over pairs of v_i * v_j, in linear time: [rows, fields, dim] -> [rows, dim]."""
    return (vectors.sum(1).square() - vectors.square().sum(1)) / 2
