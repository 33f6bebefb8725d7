"""What a trained AFN has learned, measured on a sample of rows. Of several labels, it goes by the first.

A cross's effect is the standard deviation of the part of the logit that its columns explain only together.
Swapping a set S of columns for another row's, in every combination, gives the variance of all crosses that
contain S (Liu and Owen, JASA 2006). What the larger crosses explain is then taken off.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, count
from typing import Any

import torch
from torch import Tensor

from pipeline.models.afn import AFN

MAX_ORDER = 4
# Of each order, so many sets are tried with one more column, and so many of the results are measured.
GROWN, MEASURED = 16, 48
SHOWN_CROSSES, SHOWN_NEURONS, NEURON_COLUMNS = 10, 8, 4

Cross = frozenset[str]


def analyse(
    tower: AFN, embeddings: Tensor, values: Tensor, columns: Sequence[str], progress: Callable[[float], object] = bool
) -> dict[str, Any]:
    """`columns` names each field's. The rows must be in random order. `progress` hears what share is done."""
    with torch.no_grad():
        logs = tower.normed_logs(embeddings, values)
    fields = defaultdict[str, list[int]](list)
    for field, name in enumerate(columns):
        fields[name].append(field)
    variances = _shared_variances(tower, logs, fields, progress)
    exponents, names = tower.exponents(), list(fields)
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
            "orders": sum(orders[field] for field in own),
        }
        for name, own in fields.items()
    ]
    crosses = [
        {"columns": sorted(cross, key=fields.__getitem__), "effect": variance**0.5}
        for cross, variance in _own_variances(variances).items()
        if variance > 0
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
    names, centred, shares = dict(zip(dict.fromkeys(columns), count())), logs - logs.mean(0), {}
    places = torch.tensor([names[column] for column in columns])
    for neuron in effects.argsort(descending=True)[:SHOWN_NEURONS].tolist():
        by_field = (
            torch.einsum("rd,rdf->rf", slopes[:, neuron] * raw[:, neuron], centred) * layer.orders[neuron].detach()
        )
        variances = torch.zeros(len(logs), len(names)).index_add(1, places, by_field).var(0)
        shares[neuron] = variances / variances.sum().clamp(min=1e-30)
    return {neuron: effects[neuron].item() for neuron in shares}, shares


@torch.no_grad()
def _shared_variances(
    tower: AFN, logs: Tensor, fields: Mapping[str, list[int]], progress: Callable[[float], object]
) -> dict[Cross, float]:
    """For each set that was measured, the variance of all crosses that contain it. No set has more than its parts."""
    layer, measured = tower.log_layer, count(1)
    # A swap changes the exponents by its own fields' terms, so its cost does not grow with the other columns.
    exponents, changes = layer.orders @ logs.mT, (logs.roll(1, 0) - logs).mT

    @cache
    def logits(swapped: Cross) -> Tensor:
        own = sorted(field for name in swapped for field in fields[name])
        return tower.mlp(layer.from_exponents(exponents + layer.orders[:, own] @ changes[:, own]))[:, 0].double()

    def variance(cross: Cross) -> float:
        difference = torch.stack([(-1) ** len(part) * logits(part) for part in _subsets(cross)]).sum(0)
        progress(next(measured) / (len(fields) + MEASURED * (MAX_ORDER - 1)))
        return difference.square().mean().item() / 2 ** len(cross)

    singles = [Cross([name]) for name in fields]
    found = level = {single: variance(single) for single in singles}
    for _ in range(1, MAX_ORDER):
        strongest = sorted(level, key=level.__getitem__, reverse=True)[:GROWN]
        larger = dict.fromkeys(cross | single for cross in strongest for single in singles if not single <= cross)
        bounds = {cross: sorted(level.get(cross - {name}, 0) for name in cross) for cross in larger}
        level = {cross: variance(cross) for cross in sorted(bounds, key=bounds.__getitem__, reverse=True)[:MEASURED]}
        found = found | level
    return found


def _own_variances(shared: dict[Cross, float]) -> dict[Cross, float]:
    """Of the sets of several columns."""
    own: dict[Cross, float] = {}
    for cross in sorted((cross for cross in shared if len(cross) > 1), key=len, reverse=True):
        own[cross] = max(shared[cross] - sum(variance for larger, variance in own.items() if cross < larger), 0)
    return own


def _subsets(cross: Cross) -> Iterator[Cross]:
    return (Cross(part) for size in range(len(cross) + 1) for part in combinations(sorted(cross), size))
