"""Wide & Deep (Cheng et al., DLRS 2016). Both parts get every field, `data.crosses` included.

logit = linear + MLP(concat(v_1, ..., v_m))
"""

from collections.abc import Sequence

from torch import Tensor

from pipeline.models.bases import WithLinearPart
from pipeline.models.layers import mlp
from pipeline.models.tower import Positive, Rate, Size


class WideDeep(WithLinearPart):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        linear_gain: Positive,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain, linear_gain)
        self.mlp = mlp(fields * embedding_dim, hidden, dropout)

    def interact(self, vectors: Tensor) -> Tensor:
        return self.mlp(vectors.flatten(1)).squeeze(1)
