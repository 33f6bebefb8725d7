import sys
from types import SimpleNamespace

import fbgemm_gpu
import pytest

from pipeline.errors import UserError
from pipeline.training import kernels
from tests.support import run_stage


def install(monkeypatch, fbgemm, torch):
    monkeypatch.setattr(kernels, "version", {"fbgemm-gpu": fbgemm, "torch": torch}.get)


def test_every_pair_in_fbgemms_own_table_passes_and_so_does_a_nightly(monkeypatch):
    for fbgemm, torch in [*fbgemm_gpu._fbgemm_torch_compat_table.items(), ("2027.1", "2.17")]:
        install(monkeypatch, f"{fbgemm}.0+cpu", f"{torch}.1+cu130")
        kernels.load_kernels()


@pytest.mark.parametrize("torch", ["2.16.0", "2.13.0+cpu", "2.1.4"])
def test_another_torch_is_refused_before_any_work(monkeypatch, tmp_path, torch):
    install(monkeypatch, "1.9.0+cpu", torch)
    with pytest.raises(UserError, match=r"works only with torch 2\.14, and torch 2.* is installed"):
        run_stage("fit", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_build_that_does_not_load_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    with pytest.raises(UserError, match=r"fbgemm does not load.*AFNPLUS_DEVICE=cpu"):
        kernels.load_kernels()


@pytest.mark.parametrize(
    ("fbgemm", "major", "refusal"),
    [
        ("1.9.0", 7, "no kernels for the Tesla T4"),
        ("1.9.0+cpu", 9, "AFNPLUS_DEVICE=cuda"),
        ("1.9.0", 8, None),
        ("1.9.0+cu130", 12, None),
    ],
)
def test_a_card_that_fbgemm_has_no_kernels_for_is_refused_before_any_work(
    monkeypatch, tmp_path, fbgemm, major, refusal
):
    install(monkeypatch, fbgemm, "2.14.1")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr(
        "torch.cuda.get_device_properties", lambda _: SimpleNamespace(name="Tesla T4", major=major, minor=5)
    )
    monkeypatch.setattr("pipeline.stages.fit.Fit.prepare", lambda _: 1 / 0)
    with pytest.raises(UserError if refusal else ZeroDivisionError, match=refusal):
        run_stage("fit", tmp_path / "run", "cluster.gpus=true", "train.precision=fp32")
