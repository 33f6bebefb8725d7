"""xDeepFM (Lian et al., KDD 2018).

logit = linear + CIN(v) + MLP(concat(v_1, ..., v_m))
"""

from collections.abc import Sequence

from torch import Tensor

from pipeline.models.cin import CIN
from pipeline.models.layers import mlp
from pipeline.models.tower import Positive, Rate, Size, Sizes


class XDeepFM(CIN):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        linear_gain: Positive,
        maps: Sizes,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(fields, embedding_dim, init_std, gain, linear_gain, maps)
        self.mlp = mlp(fields * embedding_dim, hidden, dropout)

    def interact(self, vectors: Tensor) -> Tensor:
        return super().interact(vectors) + self.mlp(vectors.flatten(1)).squeeze(1)
