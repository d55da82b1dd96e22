import pytest
import torch

from fused_mqa import KernelConfig
from fused_mqa.common import devices
from fused_mqa.dispatch import plan_cache

if not torch.cuda.is_available():
    PATHS = ["portable", "reference"]
elif devices.limits(torch.device("cuda")).capability == (9, 0):
    PATHS = ["hopper", "portable"]
else:
    PATHS = ["portable"]


@pytest.fixture
def fresh_plans():
    """For a test that changes what a plan rests on."""
    plan_cache.clear()
    yield
    plan_cache.clear()


@pytest.fixture
def without_triton(monkeypatch, fresh_plans):
    monkeypatch.setattr(devices, "INTERPRETED", False)


@pytest.fixture(params=PATHS)
def on_path(request):
    """Gives the `config` that takes a call down one of this machine's paths; skips what that path lacks."""
    path = request.param
    if path == "reference":
        request.getfixturevalue("without_triton")

    def config(fp8=False, **fields):
        if fp8 and torch.cuda.is_available() and not devices.has_fp8(torch.device("cuda")):
            pytest.skip("this GPU has no FP8")
        return None if path == "reference" else KernelConfig(path=path, **fields)

    return config


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float16: torch.randn(shape, generator=generator).to(dtype).to(device)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def assert_rows_close():
    """Every row is within one epsilon of `out`'s type, relative to its own norm; so a row of zeros is exact."""

    def check(out, expected, epsilons=1):
        assert out.shape == expected.shape
        error = (out.double() - expected).norm(dim=-1)
        allowed = epsilons * torch.finfo(out.dtype).eps * expected.double().norm(dim=-1)
        assert (error <= allowed).all(), f"worst row: {(error / allowed).nan_to_num(posinf=torch.inf).max():.2f} x"

    return check
