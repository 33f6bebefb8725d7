"""Progressive layered extraction (Tang et al., RecSys 2020). Each label k has a path x_k, beside a shared one x_s.

    x_k' = gate_k(x_k) over k's experts of x_k and the shared experts of x_s
    x_s' = gate_s(x_s) over all the experts
    logit_k = MLP_k(x_k after the last level)

Every path starts as concat(v_1, ..., v_m).
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.bases import Interacting
from pipeline.models.layers import Gate, hidden_layers, mlp
from pipeline.models.tower import Positive, Rate, Size, Sizes


class _Level(nn.Module):
    """The shared path comes last, and ends before the last level's gates."""

    def __init__(self, before: int, after: int, experts: int, dropout: float, labels: int, is_last: bool) -> None:
        super().__init__()
        self.experts: Any = nn.ModuleList(
            nn.ModuleList(hidden_layers(before, [after], dropout) for _ in range(experts)) for _ in range(labels + 1)
        )
        mixed = [2 * experts] * labels + [(labels + 1) * experts] * (not is_last)
        self.gates = nn.ModuleList(Gate(before, count) for count in mixed)

    def forward(self, paths: list[Tensor]) -> list[Tensor]:
        *own, shared = ([expert(path) for expert in group] for group, path in zip(self.experts, paths, strict=True))
        choices = [*(outputs + shared for outputs in own), [*chain(*own), *shared]]
        return [gate(path, outputs) for gate, path, outputs in zip(self.gates, paths, choices, strict=False)]


class PLE(Interacting):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        experts: Size,
        levels: Sizes,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        widths = [fields * embedding_dim, *levels]
        self.levels = nn.ModuleList(
            _Level(widths[index], width, experts, dropout, labels, index == len(levels) - 1)
            for index, width in enumerate(levels)
        )
        self.heads = nn.ModuleList(mlp(levels[-1], hidden, dropout) for _ in range(labels))

    def interact(self, vectors: Tensor) -> Tensor:
        paths = [vectors.flatten(1)] * (len(self.heads) + 1)
        for level in self.levels:
            paths = level(paths)
        return torch.cat([head(path) for head, path in zip(self.heads, paths, strict=True)], dim=1).squeeze(1)
