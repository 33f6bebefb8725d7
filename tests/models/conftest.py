import pytest
import torch

from pipeline.models.ops import products


@pytest.fixture(params=[False, True], ids=["torch", "oneDNN"])
def onednn(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    dtypes = {torch.float32, torch.bfloat16} if products.has_bf16(torch.device("cpu")) else {torch.float32}
    monkeypatch.setattr(products, "ONEDNN_DTYPES", dtypes if request.param else set())
    monkeypatch.setattr(products, "LEAST_ONEDNN_MULTIPLICATIONS", 1)
