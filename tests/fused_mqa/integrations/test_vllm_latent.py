"""Our back ends for dense and sparse latent attention, under the stand-in for vLLM."""

import sys
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from fabench import vllm_plugin
from fused_mqa import UnsupportedError, read_sparse_cache, reference, write_sparse_cache
from fused_mqa.integrations.vllm.slots import find_slots
from tests.fused_mqa.integrations import fake_vllm, fake_vllm_latent
from tests.fused_mqa.integrations.fake_vllm import PAGE, RELEASES, AttentionBackendEnum
from tests.fused_mqa.integrations.fake_vllm_latent import MLAPrefillBackendEnum, layer_arguments
from tests.fused_mqa.prefill.cases import rel_error

HEADS, SCALE = 4, 0.07
SPARSE = {"hf_text_config": SimpleNamespace(index_topk=48), "dtype": torch.bfloat16}


@pytest.fixture
def start(monkeypatch):
    """Gives the back end and the config of a latent model."""

    def backend(release=RELEASES[0], **fields):
        current = fake_vllm.config(use_mla=True, **fields)
        fake_vllm.install(partial(monkeypatch.setitem, sys.modules), current, release)
        vllm_plugin.register()
        return AttentionBackendEnum.CUSTOM.get_class(), current

    return backend


def prefill_backend(current):
    own = resolve_name(current.attention_config.mla_prefill_backend.get_path())
    return own(HEADS, SCALE, 512, 128, 64, 128, current)


def start_builder(backend, current, implementation, dtype=torch.half, page=PAGE):
    layer = fake_vllm.layer(implementation, backend)
    layer.prefill_backend, current.compilation_config.static_forward_context["layer"] = prefill_backend(current), layer
    spec = fake_vllm.spec(1, 576, 576, dtype, block_size=page)
    return backend.get_builder_cls()(spec, ["layer"], current, current.device_config.device)


def attend(q, k, v, **options):
    return reference.attention(*(x.double()[None] for x in (q, k, v)), softmax_scale=SCALE, **options)[0]


@pytest.mark.parametrize(("fields", "name"), [({}, "LatentBackend"), (SPARSE, "SparseBackend")])
def test_custom_is_the_back_end_that_suits_the_model(fields, name, start):
    backend, _ = start(**fields)
    assert (backend.__name__, backend.get_name(), backend.is_mla()) == (name, "CUSTOM", True)


@pytest.mark.parametrize(("release", "in_parts"), [("0.26", True), ("0.36", False)])
def test_short_requests_read_the_latent_cache(release, in_parts, start, draw, ints):
    backend, current = start(release)
    implementation = backend.get_impl_cls()(**layer_arguments(HEADS))
    assert implementation.start.reserved is not None and not implementation.supports_quant_query_input
    builder, table = start_builder(backend, current, implementation), ints([[3, 1], [2, 0], [0, 0]])
    step = builder.build(0, fake_vllm.common_metadata([1, 4, 0], [20, 9, 0], table))
    assert implementation.start.reserved is None and step.decode.max_query_len == 4
    for cache in draw(2, 4, PAGE, 576):
        cache[0] = cache[1, 4:] = cache[2, 9:] = torch.nan
        latent, rope = draw(HEADS, 5, 512).transpose(0, 1), draw(5, HEADS, 192)[..., 128:]  # as vLLM has them
        q = torch.cat([latent, rope], -1)
        out, _ = implementation.forward_mqa((latent, rope) if in_parts else q, cache, step, None)
        for rows, keys in ((slice(1), cache[[3, 1]].flatten(0, 1)[:20, None]), (slice(1, 5), cache[2, :9, None])):
            assert rel_error(out[rows], attend(q[rows], keys, keys[..., :512], causal=True)) < 2e-3
    assert len(step.decode.fused_mqa_plans) == 1


@pytest.mark.parametrize("release", RELEASES)
def test_a_chunk_attends_to_itself_and_to_each_part_of_its_earlier_tokens(release, start, draw, ints):
    backend, current = start(release)
    backend.get_impl_cls()(**layer_arguments(HEADS))
    prefill, offsets, earlier = prefill_backend(current), ints([0, 20, 25]), ints([[0, 7, 16], [0, 0, 11]])
    (q, k), v = draw(2, 25, HEADS, 192), draw(25, HEADS, 256)[..., 128:]
    context = fake_vllm_latent.context26(earlier, [9, 11]) if release == "0.26" else None
    prefill.prepare_metadata(fake_vllm_latent.prefill_metadata(offsets, 20, context))
    out = prefill.run_prefill_new_tokens(q=q, k=k, v=v, return_softmax_lse=False, out=None, output_scale=None)
    for rows in (slice(20), slice(20, 25)):
        assert rel_error(out[rows], attend(q[rows], k[rows], v[rows], causal=True)) < 2e-3

    part = {"chunk_idx": 1} if context else {"chunk": fake_vllm_latent.context36(offsets, 20, earlier[1], 11)}
    out, lse = prefill.run_prefill_context_chunk(**part, q=q, k=k[:11], v=v[:11])
    assert rel_error(out[20:], attend(q[20:], k[:11], v[:11])) < 2e-3
    expected = (SCALE * torch.einsum("qhd,khd->hqk", q[20:].double(), k[:11].double())).logsumexp(-1)
    assert lse.is_contiguous() and rel_error(lse[:, 20:], expected) < 1e-3
    assert not out[:20].any() and (lse[:, :20] == -torch.inf).all()  # that request has no tokens in this part


def test_the_users_choice_for_chunks_stands_and_another_plugins_is_not_taken_for_ours(start):
    backend, current = start()
    current.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.FLASH_ATTN
    backend.get_impl_cls()(**layer_arguments(HEADS))
    assert current.attention_config.mla_prefill_backend is MLAPrefillBackendEnum.FLASH_ATTN
    backend, _ = start()
    fake_vllm_latent.register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, "theirs.Backend")
    with pytest.raises(UnsupportedError, match="another plugin's"):
        backend.get_impl_cls()(**layer_arguments(HEADS))


@pytest.mark.parametrize(("release", "cache_type"), [("0.26", "auto"), ("0.26", "fp8_ds_mla"), ("0.36", "fp8_ds_mla")])
def test_each_token_attends_to_the_positions_that_the_indexer_chose(release, cache_type, start, draw, ints):
    backend, current = start(release, **SPARSE)
    chosen = ints([[-1] * 48] * 8)  # the indexer fills it in each layer
    arguments = layer_arguments(HEADS, kv_cache_dtype=cache_type, topk_indices_buffer=chosen)
    implementation, dtype = backend.get_impl_cls()(**arguments), torch.bfloat16 if cache_type == "auto" else torch.uint8
    start_builder(backend, current, implementation, dtype, 64)
    cache = chosen.new_empty(backend.get_kv_cache_shape(3, 64, 1, 576, cache_type), dtype=dtype)
    write_sparse_cache(cache[:, :, None], draw(192, 576, dtype=torch.bfloat16), slots=ints(range(192)))
    lists = [list(range(40, 88)), [5, -1, 0], [70]]
    for row, positions in zip(chosen, lists, strict=False):
        row[: len(positions)] = ints(positions)
    table, requests = ints([[2, 0], [1, 2]]), [0, 1, 1]
    q = draw(3, HEADS, 576, dtype=torch.bfloat16)
    step = fake_vllm_latent.sparse_metadata(ints([*requests, 0]), table)
    out, _ = implementation.forward_mqa(q.tensor_split([512], -1), cache, step, None)
    for token, (request, positions) in enumerate(zip(requests, lists, strict=True)):
        slots = ints([int(table[request, x // 64]) * 64 + x % 64 for x in positions if x >= 0])
        keys = read_sparse_cache(cache[:, :, None], slots)[:, None]
        assert rel_error(out[token], attend(q[token, None], keys, keys[..., :512])[0]) < 8e-3


def test_positions_outside_the_table_are_no_keys_and_long_lists_are_whole(ints):
    positions = ints([[-1] * 2050] * 3)
    positions[0, 1], positions[0, 2049], positions[1, 0], positions[2, 0] = 3, 65, 128, 0
    slots, lengths = find_slots(positions, ints([1, 0, 2]), ints([[4, 5], [7, 2]]), 64)
    assert lengths.tolist() == [2050, 0, 0] and slots[slots != -1].tolist() == [7 * 64 + 3, 2 * 64 + 1]


@pytest.mark.parametrize(
    ("fields", "arguments", "name"),
    [
        ({}, {"sliding_window": 128}, "a window"),
        ({}, {"logits_soft_cap": 30.0}, "a softcap"),
        ({}, {"sinks": torch.zeros(HEADS)}, "sinks"),
        ({"dcp": 2}, {}, "context parallelism"),
        ({"additional_config": {"fused_mqa_fp8": True}}, {}, "fused_mqa_fp8"),
        (
            SPARSE | {"dtype": torch.half},
            {"kv_cache_dtype": "fp8_ds_mla", "topk_indices_buffer": torch.zeros(1, 48)},
            "float16 model",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_lack_is_refused_at_start_up_by_name(fields, arguments, name, start):
    with pytest.raises(UnsupportedError, match=name):
        start(**fields)[0].get_impl_cls()(**layer_arguments(HEADS, **arguments))
