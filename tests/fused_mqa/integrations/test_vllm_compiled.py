"""What our vLLM back ends compile and launch on a Hopper GPU, read without one."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fabench import vllm_plugin
from fused_mqa.common.launcher import Kernel
from fused_mqa.common.recording import recording
from fused_mqa.dispatch import plan_cache
from fused_mqa.integrations.vllm import int8, step
from fused_mqa.integrations.vllm.slots import find_slots
from fused_mqa.step import StepPlan
from tests.fused_mqa.integrations import fake_vllm, fake_vllm_latent
from tests.fused_mqa.integrations.fake_vllm import AttentionBackendEnum
from tests.fused_mqa.step.test_compiled import launched
from tests.offline import as_gpu, in_compiler

pytestmark = pytest.mark.long

HEADS, MOST_REQUESTS, MOST_TOKENS, MAX_LEN = 16, 24, 2048, 8192


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def started(**model):
    current = fake_vllm.config(max_num_seqs=MOST_REQUESTS, dtype=torch.bfloat16, max_model_len=MAX_LEN, **model)
    current.device_config.device = torch.device("cpu")
    current.scheduler_config.max_num_batched_tokens = MOST_TOKENS
    fake_vllm.install(current=current)
    vllm_plugin.register()
    return AttentionBackendEnum.CUSTOM.get_class(), current


def over_int8():
    """Each of these gives what a builder is made of, and a function that runs a layer in a step of some lengths."""
    backend, current = started()
    own = backend.get_impl_cls()(HEADS, 128, 0.1, 2, None, None, int8.NAME)

    def run(q_lens, cache=None):
        cache = empty(99, 16, 2, 264, dtype=torch.int8).transpose(1, 2) if cache is None else cache
        q, k, v = empty(sum(q_lens), HEADS + 4, 128).split([HEADS, 2, 2], 1)
        own.do_kv_cache_update(None, k, v, cache, ints(len(q)).long())
        own.forward(None, q, k, v, cache, fake_vllm.metadata(q_lens, q_lens, ints(len(q_lens), 512)), empty(*q.shape))

    return backend, current, fake_vllm.layer(own, backend), fake_vllm.spec(2, 128, 128, torch.int8), run


def latent_layer(backend, current, **arguments):
    from fused_mqa.integrations.vllm.latent_prefill import LatentPrefillBackend

    layer = fake_vllm.layer(backend.get_impl_cls()(**fake_vllm_latent.layer_arguments(HEADS, **arguments)), backend)
    layer.prefill_backend = LatentPrefillBackend(HEADS, 0.07, 512, 128, 64, 128, current)
    return layer


def absorbed(tokens):
    return empty(HEADS, tokens, 512).transpose(0, 1), empty(tokens, HEADS, 192)[..., 128:]


def over_latent():
    backend, current = started(use_mla=True)
    layer = latent_layer(backend, current)

    def run(q_lens):
        decode, tokens = fake_vllm.metadata(q_lens, q_lens, ints(len(q_lens), 512)), sum(q_lens)
        layer.impl.forward_mqa(absorbed(tokens), empty(99, 16, 576), SimpleNamespace(decode=decode), None)
        earlier = random.Random(tokens).choice([1, 16, 300, 5000])
        context = fake_vllm_latent.context26(ints(2, len(q_lens) + 1), [earlier] * 2)
        prefill, q = layer.prefill_backend, empty(tokens, HEADS, 192)
        prefill.prepare_metadata(fake_vllm_latent.prefill_metadata(decode.query_start_loc, max(q_lens), context))
        prefill.run_prefill_new_tokens(q, q.clone(), empty(tokens, HEADS, 256)[..., 128:], False)
        k, v = empty(earlier, HEADS, 192), empty(earlier, HEADS, 256)[..., 128:]
        prefill.run_prefill_context_chunk(chunk_idx=1, q=q, k=k, v=v)

    return backend, current, layer, fake_vllm.spec(1, 576, 576, torch.bfloat16), run


def over_sparse(cache_type="auto", size=576, dtype=torch.bfloat16):
    backend, current = started(use_mla=True, hf_text_config=SimpleNamespace(index_topk=2048))
    layer = latent_layer(backend, current, kv_cache_dtype=cache_type, topk_indices_buffer=ints(MOST_TOKENS, 2048))

    def run(q_lens):
        metadata = fake_vllm_latent.sparse_metadata(ints(sum(q_lens)), ints(len(q_lens), 128))
        layer.impl.forward_mqa(absorbed(sum(q_lens)), empty(99, 64, size, dtype=dtype), metadata, None)

    return backend, current, layer, fake_vllm.spec(1, 576, 576, dtype, block_size=64), run


def over_sparse_bytes():
    return over_sparse("fp8_ds_mla", 656, torch.uint8)


@contextmanager
def only_listing_what_is_compiled():
    """Nor does a plan keep its launches, so that all of them can be recorded."""
    warmed = set()
    compile = mock.patch.object(Kernel, "compile", lambda self, x: warmed.add((self, self.key(x))))
    with as_gpu(), compile, mock.patch.object(StepPlan, "_prepare", lambda *_: None):
        yield warmed


def steps_after_start_up(kind):
    with only_listing_what_is_compiled() as warmed:
        (backend, current, layer, spec, run), draw = globals()[kind](), random.Random(0)
        current.compilation_config.static_forward_context["layer"] = layer
        backend.get_builder_cls()(spec, ["layer"], current, torch.device("cpu"))
        for _ in range(200):
            requests, longest = int(MOST_REQUESTS ** draw.random() + 0.5), int(2 ** draw.uniform(0, 10.9))
            others = [draw.choice([1, draw.randint(1, longest)]) for _ in range(requests - 1)]
            if sum(q_lens := [longest, *others]) > MOST_TOKENS:
                continue
            plan_cache.clear()
            with recording() as launches:
                run(q_lens)
            keys = [(x.kernel, x.kernel.key(x.arguments)) for x in launches]
            missed = [own.function for own, key in keys if (own, key) not in warmed and key not in own.compiled]
            assert launches and not missed, (q_lens, missed)


@pytest.mark.parametrize("kind", ["over_int8", "over_latent", "over_sparse", "over_sparse_bytes"])
def test_no_step_launches_a_kernel_that_start_up_left_out(kind):
    assert in_compiler(steps_after_start_up, kind) == []


def own_kernels():
    with as_gpu():
        for dim in (72, 128, 256):
            k = empty(5, 2, dim)
            int8.write(k, k, empty(9, 2, 16, 2 * dim + 8, dtype=torch.int8), ints(5).long())
        find_slots(ints(5, 2048), ints(5), ints(2, 128), 64)


def test_the_back_ends_own_kernels_compile_without_spills():
    kernels = in_compiler(own_kernels)
    assert [kernel.name for kernel in kernels] == ["write_kernel"] * 3 + ["slots_kernel"]
    assert not any(kernel.spill_bytes for kernel in kernels)


def layer_over_int8():
    """q, K and V; the layer's own tensors; and the options."""
    k, v, scales = int8.views(empty(9, 2, 16, 264, dtype=torch.int8))
    own = {"scales": scales, "out": empty(2, HEADS, 128)}
    return (empty(2, HEADS, 128), k, v), own, int8.keywords(128, torch.bfloat16, torch.device("cpu"))


def layer_over_latent():
    (latent, rope), cache = absorbed(2), empty(9, 16, 1, 576)
    return (rope, cache[..., 512:], cache[..., :512]), {"qv": latent}, {"causal": True}


def planned_layers(kind):
    def attend(metadata, qkv, own, options):
        return launched(lambda *qkv, **own: step.run_planned(metadata, *qkv, options, own), *qkv, **own)

    metadata, layers = fake_vllm.metadata([1, 1], [9, 9], ints(2, 512)), [globals()[kind]() for _ in range(2)]
    with as_gpu():
        for layer in layers:
            with mock.patch.object(StepPlan, "_run_unplanned", side_effect=AssertionError("not planned")):
                planned = attend(metadata, *layer)
            with mock.patch.object(StepPlan, "_prepare", lambda *_: None):
                assert planned == attend(fake_vllm.metadata([1, 1], [9, 9], metadata.block_table), *layer)
            assert "tensor 3" in planned[0]
    assert len(metadata.fused_mqa_plans) == 1


@pytest.mark.parametrize("kind", ["layer_over_int8", "layer_over_latent"])
def test_each_layer_brings_its_own_addresses_to_a_steps_plan(kind):
    assert in_compiler(planned_layers, kind)
