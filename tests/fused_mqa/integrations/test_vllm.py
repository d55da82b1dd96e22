"""The vLLM back end under a stand-in for vLLM, on tensors laid out as vLLM's are."""

import copy
import subprocess
import sys
import tomllib
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fabench import vllm_plugin
from fused_mqa import UnsupportedError, reference, warming
from fused_mqa.dispatch import planner
from fused_mqa.integrations.vllm.int8 import NAME as INT8
from tests.fused_mqa.integrations import fake_vllm
from tests.fused_mqa.integrations.fake_vllm import PAGE, AttentionBackendEnum, attend_each, config, metadata
from tests.fused_mqa.prefill.cases import rel_error

HEADS, KV_HEADS, DIM, PADDING, WIDTH = 4, 2, 32, 3, 9
# Queries and keys of each request. The last two requests of a step are vLLM's padding.
MIXED = [(1, 37), (40, 72), (4, 20), (18, 18), (0, 0), (0, 0)]
DRAFTS = [(3, 35), (3, 3), (0, 0)]


@pytest.fixture
def build(monkeypatch):
    def implementation(
        current=None, *, window=None, softcap=None, alibi=None, kind="decoder", sinks=None, cache_type="auto",
        release="0.26",
    ):  # fmt: skip
        fake_vllm.install(partial(monkeypatch.setitem, sys.modules), current or config(), release)
        vllm_plugin.register()
        own = AttentionBackendEnum.CUSTOM.get_class().get_impl_cls()
        return own(HEADS, DIM, 0.2, KV_HEADS, alibi, window, cache_type, softcap, kind, sinks=sinks)

    return implementation


@pytest.fixture
def serve(draw, device):
    """Runs one step, and gives its relative error."""

    def run(implementation, requests, *, causal=True, heads_first=False, scales=None, q_scale=None, **options):
        q_lens, lengths = zip(*requests, strict=True)
        tokens, pages = sum(q_lens), WIDTH * len(requests)
        table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(-1, WIDTH).int().to(device)
        held = draw(pages, PAGE, KV_HEADS, 2 * DIM)
        for row, length in zip(table.long(), lengths, strict=True):
            unused = torch.arange(length, WIDTH * PAGE, device=device)
            held[row[unused // PAGE], unused % PAGE] = torch.nan
        cache = held = held.transpose(1, 2).contiguous() if heads_first else held.transpose(1, 2)
        layer = SimpleNamespace(_k_scale=held.new_tensor(9).float(), _v_scale=held.new_tensor(9).float())
        if scales is not None:
            layer._k_scale, layer._v_scale = scales = torch.tensor(scales, device=device)
            codes = held.to(torch.float8_e4m3fn)
            cache = codes.view(torch.uint8)
            held = codes.float() * scales.view(2, -1).T.repeat_interleave(DIM, 1)[:, None]
        q = draw(tokens + PADDING, HEADS + 2 * KV_HEADS, DIM)[:, :HEADS]  # a slice of the QKV product
        step, out = metadata(q_lens, lengths, table, causal), torch.full(q.shape, 7.0).to(q)
        given = q
        if q_scale is not None:
            given, layer._q_scale = q.to(torch.float8_e4m3fn), torch.tensor(q_scale, device=device)
            q = given.float() * q_scale
        with torch.inference_mode():
            assert implementation.forward(layer, given, None, None, cache, step, output=out) is out
        assert (out[tokens:] == 7).all()
        return rel_error(out[:tokens], attend_each(q[:tokens], held, step, **{"softmax_scale": 0.2} | options))

    return run


@pytest.mark.parametrize(
    ("layer", "step"),
    [
        ({}, {"requests": MIXED}),
        ({}, {"requests": DRAFTS, "heads_first": True}),
        ({"window": 9, "softcap": 1}, {"requests": MIXED, "window_size": (8, 0), "softcap": 1.0}),
        ({"window": 2}, {"requests": DRAFTS, "causal": False, "window_size": (1, 1)}),
        ({}, {"requests": MIXED, "scales": [0.5, 3.0]}),
        ({}, {"requests": DRAFTS, "scales": [[0.5, 1.0], [3.0, 0.25]]}),
    ],
    ids=["mixed", "drafts", "window and softcap", "both ways", "FP8 cache", "a scale for each head"],
)
def test_a_step_is_right(layer, step, build, serve, without_triton):
    implementation = build(**layer)
    assert serve(implementation, **step) < 2e-3 and not implementation.supports_quant_query_input


def test_sinks_that_are_loaded_after_the_layer_is_built(build, serve, device, without_triton):
    sinks = torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.bfloat16, device=device), requires_grad=False)
    implementation = build(sinks=sinks)
    assert serve(implementation, MIXED, sinks=sinks.copy_(torch.arange(HEADS)).double()) < 2e-3


def test_options_that_are_set_after_the_layer_is_built(build, serve, without_triton):
    implementation = build()
    implementation.scale, implementation.sliding_window, implementation.logits_soft_cap = 0.5, (8, 0), 2.0
    assert serve(implementation, MIXED, softmax_scale=0.5, window_size=(8, 0), softcap=2.0) < 2e-3


def test_an_e4m3_q_gets_its_scale(build, serve):
    assert serve(build(), DRAFTS, scales=[0.5, 3.0], q_scale=2.0) < 4e-3


def test_the_switch_computes_chunks_in_fp8_and_leaves_drafts_alone(build, serve):
    implementation = build(config(additional_config={"fused_mqa_fp8": True, "of_another_plugin": 1}))
    assert serve(implementation, DRAFTS) < 2e-3 < serve(implementation, [(1, 37), (130, 140)]) < 0.1


def start_builder(current, *implementations, dtype=torch.half, v_dim=DIM, release="0.26", **spec):
    backend = resolve_name(vllm_plugin.BACKEND)
    layers = {f"layer {index}": fake_vllm.layer(x, backend) for index, x in enumerate(implementations)}
    current.compilation_config.static_forward_context = layers
    spec = fake_vllm.spec(KV_HEADS, DIM, v_dim, dtype, release, **spec)
    return backend.get_builder_cls()(spec, [*layers], current, torch.device("cpu")), [*layers.values()]


@pytest.fixture
def warm_up(monkeypatch):
    """The calls of `warm_up` by back ends that are built from here on."""
    monkeypatch.setattr(warming, "warm_up", spy := mock.Mock(side_effect=warming.warm_up))
    return spy


@pytest.mark.parametrize("cache_type", ["fp8", INT8])
def test_vllm_measures_its_memory_with_our_scratch_space_held(cache_type, build):
    implementation = build(current := config(), cache_type=cache_type)
    out = torch.ones(3, HEADS, DIM)
    measure = partial(implementation.forward, None, out.clone(), None, None, torch.tensor([]), None, output=out)
    assert not measure().any() and implementation.start.reserved.nbytes > 512 << 20
    start_builder(current, implementation, dtype=torch.int8 if cache_type == INT8 else torch.uint8)
    measure()  # as when it captures piecewise graphs
    assert implementation.start.reserved is None


@pytest.mark.parametrize(("dtype", "padded"), [(torch.half, None), (torch.uint8, None), (torch.half, 8192)])
def test_each_kind_of_layer_is_compiled_at_start_up_for_the_engines_cache(dtype, padded, build, warm_up):
    layers = [build(current := config(), window=window) for window in (None, 9, None)]
    start_builder(current, *layers, dtype=dtype, page_size_padded=padded)
    assert [call.kwargs["window_size"] for call in warm_up.call_args_list] == [(-1, 0), (8, 0)]
    (k, _), keywords = warm_up.call_args
    assert k.stride() == (padded // 2 if padded else PAGE * KV_HEADS * 2 * DIM, KV_HEADS * 2 * DIM, 2 * DIM, 1)
    assert keywords["page_table"].shape[1] == 1024 // PAGE and ("k_descale" in keywords) == (dtype == torch.uint8)


@pytest.mark.parametrize(
    ("release", "heads_first", "calls"), [("0.26", False, 1), ("0.26", True, 2), ("0.36", True, 1)]
)
def test_the_first_step_compiles_for_a_cache_that_was_not_foreseen(release, heads_first, calls, build, warm_up):
    implementation = build(current := config(), release=release)
    builder, (layer,) = start_builder(current, implementation, release=release)
    cache = torch.empty(5, PAGE, KV_HEADS, 2 * DIM, dtype=torch.half).transpose(1, 2)
    layer.kv_cache = cache.contiguous() if heads_first else cache
    for _ in range(2):
        builder.build(0, fake_vllm.common_metadata([1], [1], torch.zeros(1, 1024 // PAGE)))
    assert warm_up.call_count == calls and warm_up.call_args.args[0].stride(2) == layer.kv_cache.stride(1)


@pytest.mark.parametrize("release", fake_vllm.RELEASES)
def test_values_that_are_narrower_than_the_keys_are_written_and_read(release, build, draw, ints):
    implementation, v_dim = build(window=9, release=release), DIM - 8
    q, k, v = draw(20, HEADS, DIM), draw(20, KV_HEADS, DIM), draw(20, KV_HEADS, v_dim)
    cache = q.new_full([3, KV_HEADS, PAGE, DIM + v_dim], torch.nan)
    implementation.do_kv_cache_update(fake_vllm.layer(implementation), k, v, cache, ints(range(PAGE, PAGE + 20)).long())
    out = implementation.forward(
        None, q, k, v, cache, metadata([20], [20], ints([[1, 2]])), q.new_empty(20, HEADS, v_dim)
    )
    expected = reference.attention(*(x.double()[None] for x in (q, k, v)), softmax_scale=0.2, window_size=(8, 0))
    assert rel_error(out, expected[0]) < 2e-3


def test_narrower_values_in_an_fp8_cache(build, draw, ints):
    implementation, step = build(cache_type="fp8"), metadata([1, 20], [9, 30], ints([[0, 0], [2, 1]]))
    q, codes = draw(21, HEADS, DIM), draw(3, KV_HEADS, PAGE, 2 * DIM - 16, dtype=torch.float8_e4m3fn)
    layer = SimpleNamespace(_k_scale=q.new_ones(()).float(), _v_scale=q.new_ones(()).float())
    out = implementation.forward(layer, q, None, None, codes.view(torch.uint8), step, q.new_empty(21, HEADS, DIM - 16))
    assert rel_error(out, attend_each(q, codes, step, softmax_scale=0.2)) < 2e-3


def test_mimo_gets_our_back_end_from_each_release(build):
    build(release="0.36")
    ours = AttentionBackendEnum.CUSTOM.get_class()
    assert ours.supports_head_size_v(192, 128) and not ours.supports_head_size_v(128, 192)
    build(current := config(), release="0.26")
    ours = AttentionBackendEnum.FLASH_ATTN_DIFFKV.get_class()
    ours.set_head_size_v(128)
    assert ours.get_name() == "CUSTOM" and ours.is_supported_on_current_device(192, 128, True)
    assert ours.get_kv_cache_shape(5, PAGE, 2, 192) == (5, 2, PAGE, 320)
    for other in (None, AttentionBackendEnum.FLASH_ATTN_DIFFKV):
        current.attention_config.backend = other
        assert AttentionBackendEnum.FLASH_ATTN_DIFFKV.get_class() is fake_vllm.FlashAttentionDiffKVBackend


@pytest.mark.parametrize("field", ["attn_backend", "backend_cls"])
def test_a_layer_that_passes_our_back_end_over_is_named(field, build, caplog):
    def add_layer(backend):
        vllm_plugin._warn_once.cache_clear()
        setattr(layer := torch.nn.Module(), field, backend)
        torch.nn.Sequential().attn = layer

    build(current := config())
    add_layer(AttentionBackendEnum.CUSTOM.get_class())
    current.attention_config.backend = None
    add_layer(fake_vllm.FlashAttentionDiffKVBackend)
    assert not caplog.messages
    current.attention_config.backend = AttentionBackendEnum.CUSTOM
    add_layer(fake_vllm.FlashAttentionDiffKVBackend)
    assert "Sequential chooses FLASH_ATTN_DIFFKV: fused_mqa does not serve it" in caplog.text


def test_an_int8_cache_needs_values_as_wide_as_its_keys(build):
    implementation = build(current := config(), cache_type=INT8)
    with pytest.raises(UnsupportedError, match="V is narrower than K"):
        start_builder(current, implementation, dtype=torch.int8, v_dim=DIM - 8)


def test_layers_with_the_same_options_share_a_steps_plan(build, draw, ints, without_triton):
    q, caches = draw(5, HEADS, DIM), draw(4, 2, PAGE, KV_HEADS, 2 * DIM).transpose(2, 3)
    step = metadata([2, 3], [9, 12], ints([[0], [1]]))
    other = copy.copy(step)  # as vLLM makes it for a second group of caches
    for index, (window, own) in enumerate([(None, step), (4, step), (None, step), (None, other)]):
        if own is other:
            vars(other).update(vars(step), block_table=ints([[1], [0]]))
        out = build(window=window).forward(None, q, None, None, caches[index], own, output=torch.empty_like(q))
        expected = attend_each(q, caches[index], own, softmax_scale=0.2, window_size=(window - 1 if window else -1, 0))
        assert rel_error(out, expected) < 2e-3
    assert len(step.fused_mqa_plans) == 3


def test_a_kernel_that_fails_raises(build, serve, monkeypatch, fresh_plans):
    def fail(*_):
        raise RuntimeError("no launch")

    monkeypatch.delenv("FUSED_MQA_FALLBACK")
    monkeypatch.setattr(planner.Planner, "bind", lambda *_: fail)
    with pytest.raises(RuntimeError, match="no launch"):
        serve(build(), DRAFTS)


@pytest.mark.parametrize(
    ("current", "layer", "name"),
    [
        (config(), {"alibi": [1.0] * HEADS}, "ALiBi"),
        (config(), {"kind": "encoder_only"}, "encoder_only attention"),
        (config(), {"cache_type": "fp8_e5m2"}, "a fp8_e5m2 cache"),
        (config(additional_config={"fused_mqa_fp8": True}), {"cache_type": INT8}, "would round again"),
        (config(kv_transfer_config="nixl"), {"cache_type": INT8}, "a KV connector"),
        (config(dcp=2), {}, "context parallelism"),
        (config(max_num_seqs=5000), {}, "max_num_seqs over 4096"),
        (config(rswa_window=128), {}, "R-SWA"),
        (config(is_diffusion=True), {}, "diffusion"),
        (config(cache_dtype="bfloat16"), {}, "a bfloat16 cache"),
        (config(additional_config={"fused_mqa_fp8": "false"}), {}, "true or false"),
        (config(additional_config={"fused_mqa_fp_8": True}), {}, "fused_mqa_fp_8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_lack_is_refused_at_start_up_by_name(current, layer, name, build):
    with pytest.raises(ValueError, match=name):
        build(current, **layer)


def test_the_reroute_to_fa3_is_refused(build, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    with pytest.raises(UnsupportedError, match="FLASH_ATTN_VERSION=3"):
        build()


def test_the_plugin_leaves_another_plugins_back_end_in_place(monkeypatch):
    registered = fake_vllm.install(partial(monkeypatch.setitem, sys.modules))
    registered[fake_vllm.AttentionBackendEnum.CUSTOM] = "theirs.Backend"
    vllm_plugin.register()
    assert [*registered.values()] == ["theirs.Backend"]


def test_the_entry_point_loads_nothing_heavy(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    (target,) = project["entry-points"]["vllm.general_plugins"].values()
    assert resolve_name(target) is vllm_plugin.register
    code = f"import pkgutil, sys; pkgutil.resolve_name({target!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton", "fused_mqa", "numpy", "pydantic", "click"} & set(loaded)
