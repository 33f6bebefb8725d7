"""Gathering rows and summing them, each the other's backward pass.

On a CPU, `index_add` sorts its indices at each call, and takes ten times as long as summing bags does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def gather(rows: Tensor, places: Tensor, order: Tensor | None = None) -> Tensor:
    """rows[places]. `order` sorts the places, unless they ascend."""
    if not _uses_bags(rows):
        return rows.index_select(0, places)
    ascending = places if order is None else places.take(order)
    return _Linear.apply(rows, partial(_taken, places), partial(_bag_sums, order, ascending, len(rows)))


def total(terms: Tensor, owners: Tensor, count: int) -> Tensor:
    """The sum of the terms of each of `count` owners, which ascend."""
    if not _uses_bags(terms):
        return terms.new_zeros(count, terms.shape[1]).index_add(0, owners, terms)
    return _Linear.apply(terms, partial(_bag_sums, None, owners, count), partial(_taken, owners))


def gathered_total(rows: Tensor, places: Tensor, order: Tensor, owners: Tensor, count: int) -> Tensor:
    """`total` of `gather`, without what lies between."""
    if not _uses_bags(rows):
        return total(gather(rows, places), owners, count)
    transposed = partial(_bag_sums, owners.take(order), places.take(order), len(rows))
    return _Linear.apply(rows, partial(_bag_sums, places, owners, count), transposed)


def _uses_bags(rows: Tensor) -> bool:
    return rows.is_cpu and not torch.compiler.is_exporting()


def _taken(places: Tensor, rows: Tensor) -> Tensor:
    return rows.index_select(0, places)


def _bag_sums(members: Tensor | None, bags: Tensor, count: int, rows: Tensor) -> Tensor:
    members = torch.arange(len(bags)) if members is None else members
    return embedding_bag(members, rows, torch.searchsorted(bags, torch.arange(count)), mode="sum")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, apply: Callable, transposed: Callable) -> Tensor:
        ctx.transposed = transposed
        return apply(rows.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradients[0].contiguous()), None, None
