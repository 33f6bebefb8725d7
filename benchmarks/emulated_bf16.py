"""Towers that train with bf16's rounding on a CPU that lacks its instructions: for accuracy, not speed.

Importing this module makes `train.precision=auto` choose bf16, and computes bf16 products as the
hardware does: in fp32 from the rounded operands, with the result rounded once.
"""

import warnings

import torch
from torch import Tensor

from pipeline.models import products
from pipeline.models.afn import AFN
from pipeline.models.dnn import DNN

__all__ = ["AFN", "DNN"]


def _mm(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, torch.float32)
    result = left.new_empty(len(left), right.shape[1], dtype=dtype)
    return torch.mm(left.to(dtype), right.to(dtype), out=result).to(left.dtype)


_kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    _kernels.impl("mm", _mm, "CPU")
products.has_bf16 = lambda device: True
