"""FiBiNET (Huang, Zhang and Zhang, RecSys 2019), with a bilinear map for each pair of fields.

a = ReLU(W_2 ReLU(W_1 (mean(v_1), ..., mean(v_m)))),  u_i = a_i v_i
logit = linear + MLP(concat((v_i P_ij) * v_j, (u_i Q_ij) * u_j for i<j))
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.models.bases import WithLinearPart
from pipeline.models.layers import mlp
from pipeline.models.pairwise import pair_count, pair_sides
from pipeline.models.tower import Positive, Rate, Size


class FiBiNET(WithLinearPart):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        linear_gain: Positive,
        reduction: Size,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain, linear_gain)
        if fields < 2:
            raise ValueError("FiBiNET needs two fields, and the data has one.")
        squeezed, pairs = max(fields // reduction, 1), pair_count(fields)
        self.excitation = nn.Sequential(
            nn.Linear(fields, squeezed, bias=False), nn.ReLU(), nn.Linear(squeezed, fields, bias=False), nn.ReLU()
        )
        self.bilinear = nn.Parameter(torch.randn(2, pairs, embedding_dim, embedding_dim) * embedding_dim**-0.5)
        self.mlp = mlp(2 * pairs * embedding_dim, hidden, dropout)

    def interact(self, vectors: Tensor) -> Tensor:
        reweighted = vectors * self.excitation(vectors.mean(2))[..., None]
        products = []
        for (first, second), maps in zip(map(pair_sides, (vectors, reweighted)), self.bilinear, strict=True):
            products.append(second * torch.bmm(maps.mT, first))
        return self.mlp(torch.cat(products).flatten(0, 1).T).squeeze(1)
