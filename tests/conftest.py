"""Without a GPU, the portable kernels run in Triton's interpreter and tests marked `gpu` or `hopper` are skipped."""

import importlib
import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
EMULATED = os.environ.get("FABENCH_TEST_GPU")  # by `make test-other-gpus`
HAS_HOPPER = HAS_GPU and not EMULATED and torch.cuda.get_device_capability() == (9, 0)

# A kernel that fails must fail its test.
os.environ["FUSED_MQA_FALLBACK"] = "0"
for name in ("FLASH_ATTN_VERSION", "FUSED_MQA_TUNING"):
    os.environ.pop(name, None)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    startup = Path(importlib.import_module("tests.startup.sitecustomize").__file__).parent
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(startup)]))
elif EMULATED:  # now, since other conftest files ask for the GPU's limits as they load
    importlib.import_module("tests.emulation").emulate(EMULATED)


def pytest_configure():
    if EMULATED and not HAS_GPU:
        raise pytest.UsageError(f"emulating an {EMULATED} needs a CUDA GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long_on_cpu") and not HAS_GPU:
            item.add_marker("long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs an SM90 GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        if HAS_GPU and not HAS_HOPPER and str(error).startswith("FP8 needs compute capability"):
            pytest.skip("this GPU has no FP8")
        raise


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"
