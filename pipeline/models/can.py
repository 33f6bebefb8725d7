"""Co-Action Network (Bian et al., WSDM 2022). In each pair, the target's p is cut into the layers of a small MLP,
which takes the x_t of each of the other field's ids:

    h_0 = x,  h_l = tanh(h_{l-1} W_l + b_l),  H(p, x) = concat(h_1, ..., h_L)
    F = sum_t sum_{c=1..orders} H(p, x_t ** c)
    logit = MLP(concat(v_1, ..., v_m, each pair's F))

Each level of independence includes those before it. `parameter`: p and x are further columns of their tables,
apart from v. `combination`: each pair has its own p and x. `order`: each power c has its own MLP.
"""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from pipeline.models.layers import mlp
from pipeline.models.schema import Column, paired_fields
from pipeline.models.tower import Items, Pairs, Positive, Rate, Size, Sizes, Tower

# `unit_gain` scales x and W. At that scale the biases, summed over a history, would drown the products.
BIAS_GAIN = 0.01


class Grouping(nn.Module):
    """Deals ids into groups, each of one row, that share a product with that row's MLP. Here each id is alone."""

    def forward(self, owners: Tensor, rows: int) -> tuple[Tensor, Tensor, int]:
        """Each id's slot, each group's row, and the slots in a group."""
        return torch.arange(owners.shape[0], device=owners.device), owners, 1


class CAN(Tower):
    def __init__(
        self,
        columns: Sequence[Column],
        tables: Sequence[int],
        embedding_dim: Size,
        init_std: Positive,
        unit_gain: Positive,
        pairs: Pairs,
        feed_dim: Size,
        unit: Sizes,
        orders: Size,
        independence: Literal["parameter", "combination", "order"],
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std)
        self.unit_gain, self.orders, self.pairs = unit_gain, orders, paired_fields(pairs, columns)
        self.shapes = list(pairwise([feed_dim, *unit]))
        self.mlps = orders if independence == "order" else 1
        self.layer_sizes = [size for before, after in self.shapes for size in (before * after, after)]
        widths, given = (self.mlps * sum(self.layer_sizes), feed_dim), dict[tuple[int, int, int], slice]()
        # Each pair's p and x, as columns of its two tables.
        self.places: list[list[slice]] = []
        taken = dict.fromkeys(tables, embedding_dim)
        for index, pair in enumerate(self.pairs):
            keys = [(field, side, 0 if independence == "parameter" else index) for side, field in enumerate(pair)]
            for key, field, width in zip(keys, pair, widths, strict=True):
                if key not in given:
                    given[key] = slice(taken[tables[field]], taken[tables[field]] + width)
                    self.itemised[field] = taken[tables[field]] = given[key].stop
            self.places.append([given[key] for key in keys])
        self.grouping = Grouping()
        self.mlp = mlp(len(columns) * embedding_dim + len(pairs) * sum(unit), hidden, dropout, labels)

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        by_field = dict(zip(self.itemised, items, strict=True))
        inputs = [(embeddings * values[..., None]).flatten(1)]
        for (target, other), (p, x) in zip(self.pairs, self.places, strict=True):
            feed = by_field[other]
            feeds = feed.vectors[:, x] * (self.unit_gain * values[feed.owners, other, None])
            inductions = by_field[target].vectors[:, p] * values[:, target, None]
            inputs.append(feed.total(self._co_actions(inductions, feeds, feed.owners), embeddings.shape[0]))
        return self.mlp(torch.cat(inputs, dim=1)).squeeze(1)

    def _co_actions(self, inductions: Tensor, feeds: Tensor, owners: Tensor) -> Tensor:
        """inductions [rows, p's width], feeds [ids, feed_dim] -> [ids, sum(unit)]"""
        slots, group_owners, size = self.grouping(owners, inductions.shape[0])
        parts = inductions.unflatten(1, (self.mlps, -1)).split(self.layer_sizes, dim=2)
        gains = cycle([self.unit_gain, BIAS_GAIN])
        layers = ((next(gains) * part).index_select(0, group_owners) for part in parts)
        groups = group_owners.shape[0]
        padded = feeds.new_zeros(groups * size, feeds.shape[1]).index_copy(0, slots, feeds).unflatten(0, (groups, size))
        powers = torch.stack(list(accumulate([padded] * self.orders, torch.mul)), dim=1)
        # [groups, MLPs, the ids at each power that one takes, width]
        hidden, outputs = powers.unflatten(1, (self.mlps, -1)).flatten(2, 3), []
        for shape in self.shapes:
            hidden = (hidden @ next(layers).unflatten(2, shape) + next(layers)[:, :, None]).tanh()
            outputs.append(hidden.view(groups, self.orders, size, shape[1]).sum(1))
        return torch.cat(outputs, dim=2).flatten(0, 1).index_select(0, slots)
