"""The cross network of DCN, alone (Wang et al., ADKDD 2017).

x_0 = concat(v_1, ..., v_m),  x_{l+1} = x_0 (x_l . w_l) + b_l + x_l
logit = w . x_L + b
"""

import torch
from torch import Tensor, nn

from pipeline.models.bases import Interacting
from pipeline.models.layers import Logit
from pipeline.models.tower import Positive, Size


class CrossNet(Interacting):
    def __init__(
        self, fields: int, embedding_dim: Size, init_std: Positive, gain: Positive, cross_layers: Size
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        width = fields * embedding_dim
        self.weights = nn.Parameter(torch.randn(cross_layers, width) * width**-0.5)
        self.biases = nn.Parameter(torch.zeros(cross_layers, width))
        self.logit = Logit(width)

    def interact(self, vectors: Tensor) -> Tensor:
        # Every x_l is x_0 times one number per row, plus the biases so far. So x_0 takes part in one product only.
        with torch.autocast(vectors.device.type, enabled=False):
            weights = torch.cat([self.weights, self.logit.weight])
            from_biases = (nn.functional.pad(self.biases.cumsum(0), (0, 0, 1, 0)) * weights).sum(1)
            *layers, (last, rest) = zip(weights @ vectors.flatten(1).T, from_biases, strict=True)
        scale = torch.ones_like(last)
        for projected, from_bias in layers:
            scale = scale + scale * projected + from_bias
        return scale * last + rest + self.logit.bias
