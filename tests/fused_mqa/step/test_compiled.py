"""What a step compiles to, read without a GPU."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

from fused_mqa import fused_mqa_kernel, plan_step, warm_up
from fused_mqa.common import devices
from fused_mqa.common.launcher import Kernel
from fused_mqa.common.recording import recording
from fused_mqa.dispatch import plan_cache
from fused_mqa.dispatch.plan import Stages
from tests import offline
from tests.offline import A100, TUNED_ON_THIS_TRITON, as_gpu, in_compiler

pytestmark = pytest.mark.long

E4M3 = torch.float8_e4m3fn


def step(options, shapes=((2112, 2048),), path="hopper", limits=devices.H100):
    options = {"causal": True, **options}
    (heads, kv_heads), dim, page = options.pop("heads", (32, 8)), options.pop("dim", 128), options.pop("page", 16)
    k, v = torch.empty(512, page, kv_heads, 2 * dim, dtype=options.pop("dtype", torch.bfloat16)).split(dim, -1)
    tables = {"cu_seqlens_q": (66,), "cache_seqlens": (65,), "page_table": (65, 16384 // page)}
    options |= {name: torch.zeros(shape, dtype=torch.int32) for name, shape in tables.items()}
    with as_gpu(path, limits):
        for tokens, longest in shapes:
            fused_mqa_kernel(
                torch.empty(tokens, heads, dim, dtype=torch.bfloat16), k, v, max_seqlen_q=longest, **options
            )


LISTED = ["worklist_kernel", "prefill_kernel", "merge_kernel"]
EVERYTHING = {"sinks": torch.zeros(40), "attention_chunk": 8192, "softcap": 30.0, "return_softmax_lse": True}
STEPS = {
    "pages of 16": ({}, LISTED),
    "a short window": ({"window_size": (127, 0), "heads": (64, 8), "dim": 64}, LISTED[:2]),  # nothing to merge
    "a group of 5, every feature": ({"heads": (40, 8), "page": 64, **EVERYTHING}, LISTED),
    "fp8": ({"fp8": True}, ["choose_kernel", "survey_kernel", "round_kv_kernel", *LISTED, *LISTED]),
    "e4m3 cache": (
        {"dtype": E4M3, "k_descale": torch.ones(65, 8), "v_descale": torch.ones(65, 8)},
        ["choose_kernel", "gather_kernel", *LISTED, *LISTED],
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
        assert max(kernel.spill_bytes for kernel in kernels) <= 104


def test_drafts_over_e4m3_are_widened_by_pairs_in_place():
    _, prefill, _ = in_compiler(step, {"dtype": E4M3, "heads": (16, 1)}, [(260, 4)])
    assert prefill.name == "prefill_kernel" and prefill.spill_bytes == 0 and not prefill.serialised
    assert sum("F2FP.F16.E4M3" in line for _, line in prefill.sass) == 128  # of a thread's 128 values of K, or of V
    assert not any("F2F." in line for _, line in prefill.sass)


def test_no_number_of_tokens_compiles_a_kernel_of_its_own():
    for chunks in (
        [(2112, 2048), (1601, 1537), (4097, 4000)],
        [(1600, 1536), (193, 129), (364, 300)],
    ):  # long, and short
        kernels = in_compiler(step, {}, chunks)
        assert len(kernels) == 3 * len(LISTED) and len({tuple(kernel.sass) for kernel in kernels}) == len(LISTED)


def test_the_bounds_leave_out_the_kernels_that_would_have_nothing_to_do():
    single_tokens, even_chunks = in_compiler(step, {}, [(65, 1)]), in_compiler(step, {}, [(65 * 64, 64)])
    assert [kernel.name for kernel in single_tokens] == ["attend_kernel", "combine_kernel"]
    assert [kernel.name for kernel in even_chunks] == LISTED


def test_the_portable_kernels_fit_an_a100():
    kernels = in_compiler(step, {}, [(2112, 2048)], "portable", A100, capability=80)
    assert len(kernels) == 3 and all(kernel.shared_bytes <= A100.shared_bytes for kernel in kernels)


def tensors_of_a_step(batch, tokens, longest, width=1024, dtype=torch.bfloat16):
    k, v = torch.empty(512, 16, 2, 256, dtype=dtype).split(128, -1)
    tables = {"cu_seqlens_q": (batch + 1,), "cache_seqlens": (batch,), "page_table": (batch, width)}
    keywords = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in tables.items()}
    return (torch.empty(tokens, 8, 128, dtype=torch.bfloat16), k, v), keywords | {"max_seqlen_q": longest}


def launched(call, *tensors, **keywords):
    """What the driver gets, but for the addresses of scratch memory."""
    offline.addresses.clear()
    results = call(*tensors, **keywords)
    given = [*tensors, *keywords.values(), *(results if isinstance(results, tuple) else [results])]
    names = {x.data_ptr(): f"tensor {index}" for index, x in enumerate(given) if torch.is_tensor(x)}
    return [
        [names.get(x, x if abs(x) < 2**36 else "scratch") if type(x) is int else x for x in own]
        for own in offline.addresses
    ]


def replayed_and_staged():
    def sliced(length):
        k, v = torch.empty(2, 2, 2, length, 128, dtype=torch.bfloat16).transpose(2, 3)
        return (torch.empty(2, 1, 8, 128, dtype=torch.bfloat16), k, v), {}

    for make in (lambda n: tensors_of_a_step(65, n, 2048), lambda n: tensors_of_a_step(65, n // 64, 1), sliced):
        with as_gpu(), mock.patch.object(Stages, "run", autospec=True, side_effect=Stages.run) as staged:
            for length in (5000, 5001, 5002, 5003, 5100):
                qkv, keywords = make(length)
                replayed = launched(fused_mqa_kernel, *qkv, **keywords, causal=True, return_softmax_lse=True)
            assert staged.call_count == 3
            plan_cache.clear()
            assert replayed == launched(fused_mqa_kernel, *qkv, **keywords, causal=True, return_softmax_lse=True)


def test_a_replay_hands_the_driver_what_the_stages_would_at_a_new_length():
    assert in_compiler(replayed_and_staged)


def replayed_copies(dtype, options):
    scales = {name: torch.ones(65, 2) for name in ["k_descale", "v_descale"] * (dtype == E4M3)}
    with as_gpu(), mock.patch.object(Stages, "run", autospec=True, side_effect=Stages.run) as staged:
        for tokens in (5000, 5001, 5002, 5003, 5100):
            qkv, keywords = tensors_of_a_step(65, tokens, tokens // 2, dtype=dtype)
            keywords |= {**scales, **options, "causal": True}
            replayed = launched(fused_mqa_kernel, *qkv, **keywords)
        assert staged.call_count == 3
        assert plan_step(*qkv, **keywords)._memory is None
        plan_cache.clear()
        assert replayed == launched(fused_mqa_kernel, *qkv, **keywords)


@pytest.mark.parametrize("case", [(torch.bfloat16, {"fp8": True}), (E4M3, {"fp8": True}), (E4M3, {})], ids=str)
def test_a_step_that_copies_keys_is_replayed_too_and_no_plan_holds_the_copy(case):
    assert in_compiler(replayed_copies, *case)[0].name == "choose_kernel"


def planned_layers(dtype, tokens, longest):
    def layer():
        scales = {name: torch.ones(65, 2) for name in ["k_descale", "v_descale"] * (dtype == E4M3)}
        return tensors_of_a_step(65, tokens, longest, dtype=dtype)[0], scales

    (qkv, scales), (_, keywords) = layer(), tensors_of_a_step(65, tokens, longest)
    with as_gpu():
        plan = plan_step(*qkv, **keywords, **scales, causal=True)

        def run(*qkv, **given):
            return plan.run(*qkv, **{name: x for name, x in given.items() if name not in keywords})

        for sinks in (None, torch.zeros(8), None):
            qkv, scales = layer()
            given = {**keywords, **scales, "sinks": sinks}
            assert launched(run, *qkv, **given) == launched(partial(fused_mqa_kernel, causal=True), *qkv, **given)[1:]


@pytest.mark.parametrize("shape", [(torch.bfloat16, 2112, 2048), (E4M3, 65 * 16, 16)], ids=["a chunk", "e4m3 drafts"])
def test_a_plan_lists_its_work_once_and_each_layer_brings_its_own_addresses(shape):
    assert [kernel.name for kernel in in_compiler(planned_layers, *shape)] == LISTED[:1] + (LISTED[1:] + LISTED) * 3


def steps_after_warm_up(dtype, width, most):
    """Nothing is compiled: it is enough to see which kernels would be."""
    draw, warmed = random.Random(0), set()
    (_, k, v), keywords = tensors_of_a_step(1, 1, 1, dtype=dtype)
    options = {"causal": True, "page_table": keywords["page_table"] if width else None}

    def scales(batch):
        return dict.fromkeys(["k_descale", "v_descale"] * (dtype == E4M3), torch.ones(()).expand(batch, 2))

    compile = mock.patch.object(Kernel, "compile", lambda self, x: warmed.add((self, self.key(x))))
    with as_gpu(), compile:
        assert warm_up(k, v, heads=8, max_batch=most, max_tokens=2048, **options, **scales(1)) == len(warmed)
        for _ in range(300):
            batch, longest = draw.randint(1, most), int(2 ** draw.uniform(0, 10.9))
            tokens = min(draw.randint(longest + batch - 1, batch * longest), 2048)
            qkv, keywords = tensors_of_a_step(batch, tokens, longest, width or draw.randint(1, 512), dtype)
            plan_cache.clear()
            with recording() as launches:
                fused_mqa_kernel(*qkv, **keywords, **scales(batch), causal=True)
            keys = [(x.kernel, x.kernel.key(x.arguments)) for x in launches]
            missed = [own.constants for own, key in keys if (own, key) not in warmed and key not in own.compiled]
            assert launches and not missed, (batch, longest, tokens, missed)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 1024), (E4M3, 1024), (torch.bfloat16, None)])
def test_warm_up_finds_every_kernel_that_a_step_launches(dtype, width):
    assert in_compiler(steps_after_warm_up, dtype, width, 200 if width else 12) == []
