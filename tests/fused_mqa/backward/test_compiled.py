"""What the backward kernels compile to, read without a GPU."""

import re

import pytest
import torch

from fused_mqa.api import prefill_problem
from fused_mqa.call.problem import Upstream
from fused_mqa.common import devices
from fused_mqa.dispatch import plan_cache
from tests.fused_mqa.other_gpus import assert_fit, compiled_for
from tests.offline import TUNED_ON_THIS_TRITON, as_gpu, in_compiler

pytestmark = pytest.mark.long


def launch(options, path="hopper", limits=devices.H100):
    options = {"causal": True, "dim": 128, "kv_heads": 1, "deterministic": False, **options}
    dim, kv_heads, deterministic = (options.pop(name) for name in ("dim", "kv_heads", "deterministic"))
    q, k = (torch.empty(1, 4096, heads, dim, dtype=torch.float16) for heads in (32, kv_heads))
    with as_gpu(path, limits):
        problem = prefill_problem(q, k, k, deterministic=deterministic, **options)
        problem.upstream = Upstream(q, torch.empty(1, 32, 4096), q, None)
        plan_cache.lookup(problem)(problem)


HOPPER_CALLS = [{"dim": 64, "kv_heads": 32}] + [
    {"dim": dim, **options} for dim in (64, 128, 256) for options in ({}, {"softcap": 30.0}, {"deterministic": True})
]


@pytest.mark.parametrize("options", HOPPER_CALLS, ids=str)
def test_the_hopper_kernel_neither_spills_nor_serialises(options):
    _, kernel, *others = in_compiler(launch, options)
    assert kernel.shared_bytes + kernel.static_bytes <= devices.H100.shared_bytes
    assert not kernel.serialised and kernel.spills_in_a_loop == 0
    is_wide, is_ordered = options["dim"] > 128, "deterministic" in options
    assert any("REDG" in line for _, line in kernel.sass) != (is_ordered or "kv_heads" in options)  # atomics
    assert any("query_gradients" in each.name for each in others) == (is_wide and is_ordered)
    if TUNED_ON_THIS_TRITON:
        # With half of K in registers, the count of jobs has none. It is read and written once a job.
        assert kernel.spill_bytes <= (16 if options["dim"] == 128 and "softcap" not in options else 0)


@pytest.mark.parametrize(("dim", "columns"), [(64, 0), (128, 192 if TUNED_ON_THIS_TRITON else 256)])
def test_only_the_columns_of_k_and_v_that_registers_have_no_room_for_are_read_at_each_step(dim, columns):
    _, kernel, *_ = in_compiler(launch, {"dim": dim})
    from_shared = re.compile(r"HGMMA\S+ R\d+, gdesc\S+\],")  # 16 columns each. dQ's operand is transposed
    assert [16 * len(from_shared.findall("\n".join(loop))) for loop in kernel.inner_loops()] == [columns] * 2


@pytest.mark.parametrize("dim", [128, 256])
def test_one_kv_head_fills_the_gpu(dim):
    stats, kernel, d_q, *_ = in_compiler(launch, {"dim": dim})
    assert all(each.grid[0] >= devices.H100.sms for each in (stats, kernel, d_q))


FEATURES = {"softcap": 30.0, "window_size": (300, 0)}


@pytest.mark.parametrize(
    ("gpu", "options", "dim"),
    [
        *(("A100", {}, dim) for dim in (64, 128, 256)),
        *(("A100", {"deterministic": True}, dim) for dim in (128, 256)),
        *((gpu, FEATURES, dim) for gpu, dim in (("A100", 64), ("A10", 128), ("L4", 256), ("A10", 512))),
        *(("RTX5090", {}, dim) for dim in (128, 256)),
    ],
    ids=str,
)
def test_the_portable_kernels_fit_other_gpus_and_do_not_spill(gpu, options, dim):
    kernels = compiled_for(gpu, launch, {"dim": dim, **options}, "portable")
    assert_fit(gpu, kernels)
    adds = any(re.search(r"\b(RED|ATOM)", line) for _, line in kernels[1].sass)
    assert adds == (gpu == "A100" and not options) == ("unpack" in kernels[2].name)


@pytest.mark.parametrize("dim", [128, 256])
def test_the_portable_kernels_fit_an_h100(dim):
    kernels = in_compiler(launch, {"dim": dim, "softcap": 30.0}, "portable")
    assert len(kernels) == 3 and all(kernel.shared_bytes <= devices.H100.shared_bytes for kernel in kernels)
