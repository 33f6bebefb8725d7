import pytest
import torch

from pipeline.models.ops import products


@pytest.fixture(params=[False, True], ids=["torch", "oneDNN"])
def onednn(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "PREFER_ONEDNN", request.param)
    monkeypatch.setattr(products, "IS_INTEL", False)
    monkeypatch.setattr(products, "LEAST_ONEDNN_MULTIPLICATIONS", 1)
