"""Layers that towers share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn


class Hidden(nn.Linear):
    """Without a bias, since BatchNorm follows."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)


class Logit(nn.Linear):
    """The last layer, kept out of autocast: bf16 logits would tie many rows."""

    def __init__(self, width: int, labels: int = 1) -> None:
        super().__init__(width, labels)

    def forward(self, input: Tensor) -> Tensor:
        with without_autocast(input):
            return super().forward(input.to(self.weight.dtype))


def without_autocast(operand: Tensor) -> AbstractContextManager:
    """Entering autocast takes as long as a single row's layer does."""
    device = operand.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def mlp_tail(hidden: Sequence[int], dropout: float, labels: int = 1) -> nn.Sequential:
    """All of an MLP after its first linear map: [rows, hidden[0]] -> [rows, labels]."""
    layers: list[nn.Module] = []
    for index, width in enumerate(hidden):
        is_last = index == len(hidden) - 1
        following = Logit(width, labels) if is_last else Hidden(width, hidden[index + 1])
        layers += [nn.BatchNorm1d(width), nn.ReLU(inplace=True), nn.Dropout(dropout), following]
    return nn.Sequential(*layers)


def mlp(width: int, hidden: Sequence[int], dropout: float, labels: int = 1) -> nn.Sequential:
    """Linear, BatchNorm, ReLU and dropout per hidden layer, then a logit: [rows, width] -> [rows, labels]."""
    first = Hidden(width, hidden[0]) if hidden else Logit(width, labels)
    return nn.Sequential(first, *mlp_tail(hidden, dropout, labels))


def hidden_layers(width: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """An MLP without its logit: [rows, width] -> [rows, hidden[-1]]."""
    return mlp(width, hidden, dropout)[:-1]


class Gate(nn.Module):
    """Mixes experts' outputs by a softmax of its input."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.weights = nn.Linear(width, experts, bias=False)

    def forward(self, inputs: Tensor, experts: list[Tensor]) -> Tensor:
        return (self.weights(inputs).softmax(1)[..., None] * torch.stack(experts, dim=1)).sum(1)
