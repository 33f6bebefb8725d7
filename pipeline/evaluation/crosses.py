"""What a trained AFN has learned, measured on a sample of rows. Of several labels, it goes by the first.

A cross's effect is the standard deviation of the part of the logit that its columns explain only together.
Swapping a set S of columns for another row's, in every combination, gives the variance of all crosses that
contain S (Liu and Owen, JASA 2006). What the larger crosses explain is then taken off.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from pipeline.models.afn import AFN

MAX_ORDER = 4
# Of each order, so many sets are tried with one more column, and so many of the results are measured.
GROWN, MEASURED = 16, 48
SHOWN_CROSSES, SHOWN_NEURONS, NEURON_COLUMNS = 10, 8, 4

Cross = frozenset[str]


def analyse(tower: AFN, embeddings: Tensor, values: Tensor, columns: Sequence[str]) -> dict[str, Any]:
    """`columns` names each field's. The rows must be in random order."""
    with torch.no_grad():
        logs = tower.normed_logs(embeddings, values)
    variances = _shared_variances(tower, logs, columns)
    exponents, names = tower.exponents(), list(dict.fromkeys(columns))
    effects, shares = _neuron_effects(tower, logs, columns)
    neurons = [
        {
            "neuron": neuron,
            "effect": effect,
            "order": exponents[neuron].abs().sum().item(),
            "columns": [
                {"column": names[place], "share": shares[neuron][place].item()}
                for place in shares[neuron].argsort(descending=True)[:NEURON_COLUMNS].tolist()
            ],
        }
        for neuron, effect in effects.items()
    ]
    orders = exponents.abs().sum(0).tolist()
    importance = [
        {
            "column": name,
            "effect": variances[Cross([name])] ** 0.5,
            "orders": sum(order for order, column in zip(orders, columns, strict=True) if column == name),
        }
        for name in dict.fromkeys(columns)
    ]
    crosses = [
        {"columns": [name for name in dict.fromkeys(columns) if name in cross], "effect": variance**0.5}
        for cross, variance in _own_variances(variances).items()
        if len(cross) > 1 and variance > 0
    ]
    return {
        "rows": len(logs),
        "importance": sorted(importance, key=lambda one: -one["effect"]),
        "crosses": sorted(crosses, key=lambda one: -one["effect"])[:SHOWN_CROSSES],
        "neurons": neurons,
    }


def _neuron_effects(tower: AFN, logs: Tensor, columns: Sequence[str]) -> tuple[dict[int, float], dict[int, Tensor]]:
    """Of the strongest: the standard deviation of what each adds to the logit, and each column's share in it.

    Both are to first order. A column's part is what differs between its rows, where it has a level in each dimension.
    """
    layer = tower.log_layer
    with torch.no_grad():
        raw = layer.crosses(logs)
        crosses = layer.norm(raw)
    logits = tower.mlp(crosses.requires_grad_().flatten(1) @ layer.weight.flatten(0, 1))
    [slopes] = torch.autograd.grad(logits[:, 0].sum(), crosses)
    effects = (slopes * (crosses - crosses.mean(0)).detach()).sum(2).std(0)
    names, centred, shares = list(dict.fromkeys(columns)), logs - logs.mean(0), {}
    places = torch.tensor(list(map(names.index, columns)))
    for neuron in effects.argsort(descending=True)[:SHOWN_NEURONS].tolist():
        by_field = (
            torch.einsum("rd,rdf->rf", slopes[:, neuron] * raw[:, neuron], centred) * layer.orders[neuron].detach()
        )
        variances = torch.zeros(len(logs), len(names)).index_add(1, places, by_field).var(0)
        shares[neuron] = variances / variances.sum().clamp(min=1e-30)
    return {neuron: effects[neuron].item() for neuron in shares}, shares


@torch.no_grad()
def _shared_variances(tower: AFN, logs: Tensor, columns: Sequence[str]) -> dict[Cross, float]:
    """For each set that was measured, the variance of all crosses that contain it. No set has more than its parts."""
    others = logs.roll(1, 0)

    @cache
    def logits(swapped: Cross) -> Tensor:
        is_swapped = torch.tensor([column in swapped for column in columns])
        return tower.mlp(tower.log_layer(torch.where(is_swapped, others, logs)))[:, 0].double()

    def variance(cross: Cross) -> float:
        difference = torch.stack([(-1) ** len(part) * logits(part) for part in _subsets(cross)]).sum(0)
        return difference.square().mean().item() / 2 ** len(cross)

    singles = [Cross([name]) for name in dict.fromkeys(columns)]
    found = level = {single: variance(single) for single in singles}
    for _ in range(1, MAX_ORDER):
        strongest = sorted(level, key=level.__getitem__, reverse=True)[:GROWN]
        larger = dict.fromkeys(cross | single for cross in strongest for single in singles if not single <= cross)
        bounds = {cross: sorted(level.get(cross - {name}, 0) for name in cross) for cross in larger}
        level = {cross: variance(cross) for cross in sorted(bounds, key=bounds.__getitem__, reverse=True)[:MEASURED]}
        found = found | level
    return found


def _own_variances(shared: dict[Cross, float]) -> dict[Cross, float]:
    own: dict[Cross, float] = {}
    for cross in sorted(shared, key=len, reverse=True):
        own[cross] = max(shared[cross] - sum(variance for larger, variance in own.items() if cross < larger), 0)
    return own


def _subsets(cross: Cross) -> Iterator[Cross]:
    return (Cross(part) for size in range(len(cross) + 1) for part in combinations(sorted(cross), size))
