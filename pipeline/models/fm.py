"""Factorization machine (Rendle, ICDM 2010).

logit = linear + sum_{i<j} <v_i, v_j>
"""

from torch import Tensor

from pipeline.models.bases import WithLinearPart
from pipeline.models.pairwise import summed_products
from pipeline.models.tower import Positive, Size


class FM(WithLinearPart):
    def __init__(self, embedding_dim: Size, init_std: Positive, gain: Positive, linear_gain: Positive) -> None:
        super().__init__(embedding_dim, init_std, gain, linear_gain)

    def interact(self, vectors: Tensor) -> Tensor:
        return summed_products(vectors).sum(1)
