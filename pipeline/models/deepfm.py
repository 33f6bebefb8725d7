"""DeepFM (Guo et al., IJCAI 2017).

logit = linear + sum_{i<j} <v_i, v_j> + MLP(concat(v_1, ..., v_m))
"""

from torch import Tensor

from pipeline.models.pairwise import summed_products
from pipeline.models.wide_deep import WideDeep


class DeepFM(WideDeep):
    def interact(self, vectors: Tensor) -> Tensor:
        return summed_products(vectors).sum(1) + super().interact(vectors)
