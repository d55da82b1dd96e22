import pytest
import torch

from fabench.cli import doctor
from fabench.errors import MachineError
from fabench.results import Environment

H100 = Environment(
    device="cuda",
    gpu="NVIDIA H100",
    capability="9.0",
    driver="580.1",
    versions={"python": "3.12.3", "torch": "2.11.0", "triton": "3.9.0+git1", "cuda": "13.0"},
)


@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")
def test_without_a_gpu_the_portable_kernels_work_and_the_rest_says_why_not():
    checks = {check.name: check for check in doctor.run_checks()}
    assert {name for name, check in checks.items() if check.ok} - {"CUDA"} == {"PyTorch", "Triton", "fused_mqa"}
    assert "portable" in checks["fused_mqa"].detail
    assert "Hopper" in checks["FA3"].detail
    assert "fabench sweep smoke" in doctor.render(list(checks.values()))


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        ({}, []),
        ({"capability": "8.0"}, ["GPU"]),
        ({"driver": None}, ["Driver"]),
        ({"versions": H100.versions | {"cuda": "12.1"}}, ["CUDA"]),
        ({"versions": H100.versions | {"triton": "3.5.1"}}, ["Triton"]),
        ({"versions": H100.versions | {"triton": "3.10.0+git1"}}, ["Triton"]),
    ],
)
def test_each_shortfall_is_named_with_its_remedy(change, failing):
    checks = doctor.machine_checks(H100.model_copy(update=change))
    assert [check.name for check in checks if not check.ok] == failing
    assert [check.name for check in checks if check.remedy and check.remedy in doctor.render(checks)] == failing


def test_a_worker_that_cannot_start_is_a_finding(monkeypatch):
    def fail(*arguments):
        raise MachineError("cannot import what the kernels need: No module named 'triton'. Run `fabench doctor`")

    monkeypatch.setattr(doctor, "DeviceRunner", fail)
    [check] = doctor.run_checks()
    assert not check.ok
    assert check.detail.endswith("No module named 'triton'")
