"""Product-based neural network with inner products (Qu et al., ICDM 2016).

logit = MLP(concat(v_1, ..., v_m, <v_i, v_j> for i<j))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.models.bases import Interacting
from pipeline.models.layers import mlp
from pipeline.models.pairwise import pair_count, pair_indices
from pipeline.models.tower import Positive, Rate, Size


class IPNN(Interacting):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        self.mlp = mlp(fields * embedding_dim + pair_count(fields), hidden, dropout, labels)

    def interact(self, vectors: Tensor) -> Tensor:
        i, j = pair_indices(vectors)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, i * vectors.shape[1] + j)
        return self.mlp(torch.cat([vectors.flatten(1), products], dim=1)).squeeze(1)
