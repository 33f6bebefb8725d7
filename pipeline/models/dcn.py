"""Deep & Cross Network (Wang et al., ADKDD 2017).

    logit = CrossNet(v) + MLP(concat(v_1, ..., v_m))

The sum is the paper's one linear layer over both parts' outputs.
"""

from collections.abc import Sequence

from torch import Tensor

from pipeline.models.crossnet import CrossNet
from pipeline.models.layers import mlp
from pipeline.models.tower import Positive, Rate, Size


class DCN(CrossNet):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        cross_layers: Size,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(fields, embedding_dim, init_std, gain, cross_layers)
        self.mlp = mlp(fields * embedding_dim, hidden, dropout)

    def interact(self, vectors: Tensor) -> Tensor:
        return super().interact(vectors) + self.mlp(vectors.flatten(1)).squeeze(1)
