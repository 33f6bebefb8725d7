"""DCN V2 (Wang et al., WWW 2021), with its cross and deep networks side by side.

x_0 = concat(v_1, ..., v_m),  x_{l+1} = x_0 * (W_l x_l + b_l) + x_l
logit = w . x_L + MLP(x_0)

With `rank`, each W is the product of two matrices of that rank, as the paper proposes for wide inputs.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.bases import Interacting
from pipeline.models.layers import Logit, mlp
from pipeline.models.tower import Positive, Rate, Size


class DCNv2(Interacting):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        cross_layers: Size,
        rank: Size | None,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        width = fields * embedding_dim
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            if rank
            else nn.Linear(width, width)
            for _ in range(cross_layers)
        )
        self.logit, self.mlp = Logit(width, labels), mlp(width, hidden, dropout, labels)

    def interact(self, vectors: Tensor) -> Tensor:
        crossed = first = vectors.flatten(1)
        for layer in self.crosses:
            crossed = first * layer(crossed) + crossed
        return (self.logit(crossed) + self.mlp(first)).squeeze(1)
