"""What a step compiles to, read without a GPU."""

from unittest import mock

import pytest
import torch

from fused_mqa import fused_mqa_kernel
from fused_mqa.common import devices
from tests.offline import A100, TUNED_ON_THIS_TRITON, as_gpu, in_compiler

E4M3 = torch.float8_e4m3fn


def step(options, shapes=((2112, 2048),), path="hopper", limits=devices.H100):
    options = {"causal": True, **options}
    (heads, kv_heads), dim, page = options.pop("heads", (32, 8)), options.pop("dim", 128), options.pop("page", 16)
    k, v = torch.empty(512, page, kv_heads, 2 * dim, dtype=options.pop("dtype", torch.bfloat16)).split(dim, -1)
    tables = {"cu_seqlens_q": (66,), "cache_seqlens": (65,), "page_table": (65, 16384 // page)}
    options |= {name: torch.zeros(shape, dtype=torch.int32) for name, shape in tables.items()}
    # No kernel runs, so the requests that one would have chosen are no numbers to index by.
    with as_gpu(path, limits), mock.patch.object(torch.Tensor, "index_select", lambda x, _, rows: x[: len(rows)]):
        for tokens, longest in shapes:
            fused_mqa_kernel(
                torch.empty(tokens, heads, dim, dtype=torch.bfloat16), k, v, max_seqlen_q=longest, **options
            )


MIXED = ["worklist_kernel", "prefill_kernel", "attend_kernel", "combine_kernel"]  # too few keys to split and merge
LISTED = ["worklist_kernel", "prefill_kernel", "merge_kernel"]
EVERYTHING = {"sinks": torch.zeros(40), "attention_chunk": 8192, "softcap": 30.0, "return_softmax_lse": True}
STEPS = {
    "pages of 16": ({}, LISTED),
    "a short window": ({"window_size": (127, 0), "heads": (64, 8), "dim": 64}, MIXED),
    "a group of 5, every feature": ({"heads": (40, 8), "page": 64, **EVERYTHING}, LISTED),
    "fp8": ({"fp8": True}, ["choose_kernel", "survey_kernel", "round_kv_kernel", *LISTED, *LISTED]),
    "e4m3 cache": (
        {"dtype": E4M3, "k_descale": torch.ones(65, 8), "v_descale": torch.ones(65, 8)},
        ["choose_kernel", "gather_kernel", *LISTED, "prefill_kernel", "attend_kernel", "combine_kernel"],
    ),
}


@pytest.mark.parametrize(("options", "names"), STEPS.values(), ids=STEPS)
def test_a_mixed_step_neither_spills_in_a_loop_nor_serialises(options, names):
    kernels = in_compiler(step, options)
    assert [kernel.name for kernel in kernels] == names
    assert all(kernel.shared_bytes <= devices.H100.shared_bytes for kernel in kernels)
    for kernel in kernels:
        if any("UTMALDG" in line for _, line in kernel.sass):
            assert not kernel.serialised and kernel.spills_in_a_loop == 0
    if TUNED_ON_THIS_TRITON:  # the producer keeps a few words a tile on its stack
        assert max(kernel.spill_bytes for kernel in kernels) <= 96


def test_no_number_of_tokens_compiles_a_kernel_of_its_own():
    for chunks in ([(2112, 2048), (577, 513), (4097, 4000)], [(576, 512), (193, 129), (364, 300)]):  # long, and short
        kernels = in_compiler(step, {}, chunks)
        assert len(kernels) == 3 * len(LISTED) and len({tuple(kernel.sass) for kernel in kernels}) == len(LISTED)


def test_the_bounds_leave_out_the_kernels_that_would_have_nothing_to_do():
    single_tokens, even_chunks = in_compiler(step, {}, [(65, 1)]), in_compiler(step, {}, [(65 * 64, 64)])
    assert [kernel.name for kernel in single_tokens] == ["attend_kernel", "combine_kernel"]
    assert [kernel.name for kernel in even_chunks] == LISTED


def test_the_portable_kernels_fit_an_a100():
    kernels = in_compiler(step, {}, [(2112, 2048)], "portable", A100, capability=80)
    assert len(kernels) == 3 and all(kernel.shared_bytes <= A100.shared_bytes for kernel in kernels)
