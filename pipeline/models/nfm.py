"""Neural factorization machine (He and Chua, SIGIR 2017).

logit = linear + MLP(BN(sum_{i<j} v_i * v_j))
"""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.bases import WithLinearPart
from pipeline.models.layers import mlp
from pipeline.models.pairwise import summed_products
from pipeline.models.tower import Positive, Rate, Size


class NFM(WithLinearPart):
    def __init__(
        self,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        linear_gain: Positive,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain, linear_gain)
        self.norm = nn.BatchNorm1d(embedding_dim, affine=False)
        self.mlp = mlp(embedding_dim, hidden, dropout)

    def interact(self, vectors: Tensor) -> Tensor:
        return self.mlp(self.norm(summed_products(vectors))).squeeze(1)
