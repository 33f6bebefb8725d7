"""Higher-order factorization machine (Blondel et al., NIPS 2016).

    logit = linear + sum_{t=2..order} sum_{i_1<...<i_t} sum(v_{i_1}^(t) * ... * v_{i_t}^(t))

Each order t has vectors of its own, side by side in the table row.
"""

from typing import Annotated

import torch
from torch import Tensor

from pipeline.models.bases import WithLinearPart
from pipeline.models.tower import Bounds, Positive, Size


class HOFM(WithLinearPart):
    def __init__(
        self,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        linear_gain: Positive,
        order: Annotated[int, Bounds(ge=2)],
    ) -> None:
        super().__init__((order - 1) * embedding_dim, init_std, gain, linear_gain)
        self.dim = embedding_dim

    def interact(self, vectors: Tensor) -> Tensor:
        kernels = [anova_kernel(part, order) for order, part in enumerate(vectors.split(self.dim, dim=2), 2)]
        return torch.stack(kernels).sum(0)


def anova_kernel(vectors: Tensor, order: int) -> Tensor:
    """By the paper's recurrence, in time linear in the fields and in the order."""
    # For each field that can be the last of a set, the sum of those sets' products.
    ending = vectors
    for size in range(1, order):
        ending = vectors[:, size:] * ending[:, :-1].cumsum(1)
    return ending.sum((1, 2))
