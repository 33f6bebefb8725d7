"""AFN's logarithmic layer in its plain form, which defines what the tuned form must compute."""

import torch
from torch import Tensor, nn

# Keeps a cross, and the sum of squares behind its variance, far inside float32's range.
MAX_EXPONENT = 20.0


class LogLayer(nn.Module):
    """Logarithmic neurons, a BatchNorm channel for each, and the linear map that follows them."""

    def __init__(self, fields: int, dim: int, neurons: int, outputs: int) -> None:
        super().__init__()
        bound = (neurons * dim) ** -0.5
        self.orders = nn.Parameter(0.1 * torch.randn(neurons, fields))
        self.norm = nn.BatchNorm1d(neurons)
        self.weight = nn.Parameter(torch.empty(neurons, dim, outputs).uniform_(-bound, bound))

    def crosses(self, logs: Tensor) -> Tensor:
        """logs [rows, dim, fields] -> [rows, neurons, dim]."""
        return self._raised(self.orders @ logs.mT)

    def _raised(self, exponents: Tensor) -> Tensor:
        if not self.training:
            return exponents.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
        # The gradient passes through the bound, so training can pull a runaway exponent back.
        bounded = exponents.detach().clamp(-MAX_EXPONENT, MAX_EXPONENT)
        return (bounded + (exponents - exponents.detach())).exp()

    def forward(self, logs: Tensor) -> Tensor:
        """logs [rows, dim, fields] -> [rows, outputs]."""
        return self.from_exponents(self.orders @ logs.mT)

    def from_exponents(self, exponents: Tensor) -> Tensor:
        """[rows, neurons, dim] -> [rows, outputs]."""
        return self.norm(self._raised(exponents)).flatten(1) @ self.weight.flatten(0, 1)
