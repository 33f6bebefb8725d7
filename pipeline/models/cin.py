"""Compressed Interaction Network (Lian et al., KDD 2018), with xDeepFM's linear part.

X^0 = v,  X^l_h = sum_i sum_j W^l_hij (X^{l-1}_i * X^0_j)
logit = linear + w . concat(sum(X^l_h) for each layer l and map h)
"""

from itertools import pairwise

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
        # [rows, dim, maps]
        maps = first = vectors.mT.contiguous()
        *inner, last = self.layers
        sums = []
        for layer in inner:
            maps = layer((maps[..., :, None] * first[..., None, :]).flatten(2))
            sums.append(maps.sum(1))
        # Only the last maps' sums are used, so the sum over `dim` can come before their layer.
        sums.append(last((maps.mT @ first).flatten(1)))
        return self.logit(torch.cat(sums, dim=1)).squeeze(1)
