"""Compressed Interaction Network (Lian et al., KDD 2018), with xDeepFM's linear part.

X^0 = v,  X^l_h = sum_i sum_j W^l_hij (X^{l-1}_i * X^0_j)
logit = linear + w . concat(sum(X^l_h) for each layer l and map h)
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.bases import WithLinearPart
from pipeline.models.layers import Logit
from pipeline.models.tower import Positive, Size, Sizes


class CIN(WithLinearPart):
    def __init__(
        self, fields: int, embedding_dim: Size, init_std: Positive, gain: Positive, linear_gain: Positive, maps: Sizes
    ) -> None:
        super().__init__(embedding_dim, init_std, gain, linear_gain)
        self.layers = nn.ModuleList(
            nn.Linear(before * fields, after, bias=False) for before, after in pairwise([fields, *maps])
        )
        self.logit = Logit(sum(maps))

    def interact(self, vectors: Tensor) -> Tensor:
        # [maps, rows, dim]
        maps = first = vectors.transpose(0, 1).contiguous()
        layers: Any = self.layers
        *inner, last = (layer.weight for layer in layers)
        sums = []
        for weight in inner:
            # The sum over j comes first, so the outer product of the maps is never formed.
            weighted = weight.view(-1, len(first)) @ first.flatten(1)
            maps = (weighted.view(len(weight), *maps.shape) * maps).sum(1)
            sums.append(maps.sum(2).T)
        # Only the last maps' sums are used, so the sum over `dim` can come before their layer.
        sums.append((maps.transpose(0, 1).contiguous() @ vectors.mT).flatten(1) @ last.T)
        return self.logit(torch.cat(sums, dim=1)).squeeze(1)
