"""Product-based neural network with outer products (Qu et al., ICDM 2016), superposed as in the paper.

logit = MLP(concat(v_1, ..., v_m, sum_i sum_j v_i v_j^T))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.models.bases import Interacting
from pipeline.models.layers import mlp
from pipeline.models.tower import Positive, Rate, Size


class OPNN(Interacting):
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
        self.mlp = mlp((fields + embedding_dim) * embedding_dim, hidden, dropout, labels)

    def interact(self, vectors: Tensor) -> Tensor:
        total = vectors.sum(1)
        return self.mlp(torch.cat([vectors, total[:, :, None] * total[:, None]], dim=1).flatten(1)).squeeze(1)
