"""FinalNet (Zhu et al., SIGIR 2023): two blocks of factorized interaction layers, whose logits are averaged.

    a, b = split(W x + c),  layer(x) = BN(concat(a, a * b))
    g_i = sum_j G_ij v_j + d_i
    logit = (w_1 . block_1(concat(v, v * g)) + w_2 . block_2(v)) / 2

The paper also teaches each block the mean's prediction. Here only the mean has a loss.
"""

import torch
from torch import Tensor, nn

from pipeline.models.bases import Interacting
from pipeline.models.layers import Logit
from pipeline.models.tower import Positive, Rate, Size, Sizes


class _Product(nn.Module):
    def forward(self, halves: Tensor) -> Tensor:
        first, second = halves.chunk(2, dim=1)
        return torch.cat([first, first * second], dim=1)


class FinalNet(Interacting):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        hidden: Sizes,
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        if any(width % 2 for width in hidden):
            raise ValueError("hidden must have even widths, since each layer is split in two.")
        self.gate = nn.Linear(fields, fields)
        nn.init.zeros_(self.gate.weight)
        nn.init.ones_(self.gate.bias)
        self.gated = _block(2 * fields * embedding_dim, hidden, dropout, labels)
        self.plain = _block(fields * embedding_dim, hidden, dropout, labels)

    def interact(self, vectors: Tensor) -> Tensor:
        gated = torch.cat([vectors, vectors * self.gate(vectors.mT).mT], dim=1)
        return ((self.gated(gated.flatten(1)) + self.plain(vectors.flatten(1))) / 2).squeeze(1)


def _block(width: int, hidden: Sizes, dropout: float, labels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip([width, *hidden], hidden, strict=False):
        layers += [nn.Linear(before, after), _Product(), nn.BatchNorm1d(after), nn.Dropout(dropout)]
    return nn.Sequential(*layers, Logit(hidden[-1], labels))
