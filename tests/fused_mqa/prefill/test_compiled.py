"""What the prefill kernels compile to, read without a GPU."""

import pytest
import torch

from fused_mqa import KernelConfig, attention, attention_varlen, fused_mqa_kernel
from fused_mqa.common import devices
from tests.fused_mqa.other_gpus import assert_fit, compiled_for
from tests.offline import TUNED_ON_THIS_TRITON, as_gpu, in_compiler

pytestmark = pytest.mark.long


def launch(options, fields=None, path="hopper", limits=devices.H100):
    options = {"causal": True, "config": KernelConfig(**fields or {}), **options}
    dim, kv_heads, dtype = options.pop("dim", 128), options.pop("kv_heads", 1), options.pop("dtype", torch.float16)
    packed, v_dim, page_size = options.pop("packed", False), options.pop("v_dim", dim), options.pop("page_size", None)
    for length in options.pop("lengths", [4096]):
        q, k = (torch.empty(1, length, heads, dim, dtype=dtype) for heads in (32, kv_heads))
        with as_gpu(path, limits):
            if packed:
                attention_varlen(
                    q[0], k[0], k[0, ..., :v_dim], *[torch.zeros(3, dtype=torch.int32)] * 2, length, length, **options
                )
            elif page_size:
                pages, table = k.view(-1, page_size, kv_heads, dim), torch.zeros(1, length // page_size).int()
                fused_mqa_kernel(q, pages, pages, page_table=table, cache_seqlens=table[:, 0], **options)
            else:
                attention(q, k, k[..., :v_dim], **options)


EVERYTHING = {"packed": True, "return_softmax_lse": True, "window_size": (100, 0), "softcap": 30.0}
HOPPER_CALLS = {
    "fp16": {},
    "bf16, 8 KV heads": {"dtype": torch.bfloat16, "kv_heads": 8},
    "head_dim 64": {"dim": 64},
    "head_dim 256": {"dim": 256},
    "every feature": EVERYTHING,
    "fp8": {"fp8": True},
    "int8, 8 KV heads": {"fp8": True, "qk_int8": True, "kv_heads": 8},
    "fp8, every feature": {"fp8": True, **EVERYTHING},
    "int8 scores": {"qk_int8": True},
}


@pytest.mark.parametrize("options", HOPPER_CALLS.values(), ids=HOPPER_CALLS)
def test_the_hopper_kernel_neither_spills_nor_serialises(options):
    *preparation, kernel = in_compiler(launch, options)
    assert 0.8 < kernel.shared_bytes / devices.H100.shared_bytes <= 1
    loops = kernel.inner_loops()
    assert len(loops) >= 2 and all(any("GMMA" in line for line in loop) for loop in loops)
    assert not kernel.serialised and kernel.spills_in_a_loop == 0
    if TUNED_ON_THIS_TRITON:
        assert [each.spill_bytes for each in (*preparation, kernel)] == [0] * (len(preparation) + 1)


def from_e4m3():
    q, k = (torch.empty(1, 4096, heads, 128, dtype=torch.float8_e4m3fn) for heads in (32, 1))
    with as_gpu():
        attention(q, k, k, causal=True, k_descale=torch.ones(1, 1))


def test_e4m3_operands_are_moved_16_bytes_at_a_time_and_take_the_fp8_kernel():
    repack, attend = in_compiler(from_e4m3)
    assert repack.spill_bytes == 0 and not any("E.U8" in line for _, line in repack.sass)
    assert all(any("QGMMA" in line for line in loop) for loop in attend.inner_loops()) and attend.spills_in_a_loop == 0


def test_the_lone_warpgroup_of_a_short_call_has_registers_for_head_dim_256():
    (kernel,) = in_compiler(launch, {"dim": 256, "lengths": [256]})
    assert len(kernel.inner_loops()) == 1 and kernel.spills_in_a_loop == 0


@pytest.mark.parametrize("dim", [128, 256])
def test_fp8_preparation_with_rope_fits_the_least_shared_memory_of_a_gpu_with_fp8(dim):
    tables = dict.fromkeys(["rotary_cos", "rotary_sin"], torch.empty(4096, dim // 2))
    *passes, attend = in_compiler(launch, {"fp8": True, "dim": dim, **tables})
    assert len(passes) == 3 and all(kernel.shared_bytes <= 99 * 1024 for kernel in passes)
    assert attend.shared_bytes <= devices.H100.shared_bytes


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_loads_its_tables_as_vectors(interleaved, fp8):
    tables = dict.fromkeys(["rotary_cos", "rotary_sin"], torch.empty(4096, 64, dtype=torch.float16))
    *passes, _ = in_compiler(launch, {"fp8": fp8, "rotary_interleaved": interleaved, **tables})
    assert passes and not any("LDG.E.U16" in line for kernel in passes for _, line in kernel.sass)


def test_the_fixed_step_looks_for_no_maximum_and_in_fp8_takes_no_exponential():
    for options, absent in (({}, "FMNMX"), ({"fp8": True}, "MUFU")):
        for loop in in_compiler(launch, options)[-1].inner_loops():
            assert sum(absent in line for line in loop) <= 2


def test_int8_scores_are_half_as_many_products_as_the_values():
    for loop in in_compiler(launch, {"qk_int8": True})[-1].inner_loops():
        assert [sum(kind in line for line in loop) for kind in ("IGMMA", "HGMMA")] == [4, 8]


def test_no_product_is_padded_at_192_and_128():
    (kernel,) = in_compiler(launch, {"dim": 192, "v_dim": 128, "kv_heads": 8})
    assert kernel.shared_bytes <= devices.H100.shared_bytes and not kernel.serialised and kernel.spills_in_a_loop == 0
    assert [sum("HGMMA.64x128x16" in line for line in loop) for loop in kernel.inner_loops()] == [(192 + 128) // 16] * 2


@pytest.mark.parametrize("path", ["hopper", "portable"])
def test_no_length_compiles_a_kernel_of_its_own(path):
    kernels = in_compiler(launch, {"lengths": [1024, 1025, 4096, 8191]}, {}, path)
    assert len(kernels) == 4 and len({tuple(kernel.sass) for kernel in kernels}) == 1


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        ("hopper", [{"block_q": 64}, {"block_k": 64}, {"prefetch": 1}, {"pingpong": False}, {"pack_gqa": False}]),
        (
            "portable",
            [
                {"block_q": 64},
                {"block_k": 32},
                {"prefetch": 2},
                {"num_warpgroups": 1},
                {"pack_gqa": False},
                {"block_v": 32},
            ],
        ),
    ],
)
def test_each_field_changes_the_kernel(path, changes):
    kernels = [in_compiler(launch, {}, fields, path)[0] for fields in [{}, *changes]]
    assert len({tuple(kernel.sass) for kernel in kernels}) == len(kernels)


def test_persistent_changes_the_grid():
    grids = [in_compiler(launch, {}, {"persistent": persistent})[0].grid for persistent in (True, False)]
    assert grids == [(devices.H100.sms, 1, 1), (4096 * 32 // 128, 1, 1)]


@pytest.mark.parametrize(
    ("gpu", "options", "dim"),
    [
        *(("A100", {}, dim) for dim in (64, 128, 256)),
        *((gpu, EVERYTHING, dim) for gpu, dim in (("A100", 128), ("A10", 256))),
        *((gpu, {}, dim) for gpu, dim in (("L4", 512), ("RTX5090", 128), ("RTX5090", 256))),
        *(("A100", {"page_size": 16}, dim) for dim in (128, 256)),
        ("A100", {"qk_int8": True}, 256),
        ("L4", {"fp8": True}, 128),
        ("A10", {"lengths": [2]}, 256),
    ],
    ids=str,
)
def test_the_portable_kernel_fits_other_gpus_and_does_not_spill(gpu, options, dim):
    assert_fit(gpu, compiled_for(gpu, launch, {"dim": dim, **options}, {}, "portable"))
