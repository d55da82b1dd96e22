"""Small models with random weights, on our attention and on transformers' own.

Outside `fallbacks`, a call that leaves our kernels raises.
"""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers

from fused_mqa import UnsupportedError
from fused_mqa.dispatch import plan_cache
from fused_mqa.integrations.transformers_cache import FusedCache
from tests.fused_mqa.integrations.fallbacks import fallbacks
from tests.fused_mqa.integrations.tiny_models import IS_RECENT, tiny_config, tiny_model
from tests.fused_mqa.prefill.cases import rel_error

SHAPE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15, "pad_token_id": 0}
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE),
    "sliding window": lambda: transformers.MistralConfig(**SHAPE, sliding_window=8),
    "softcap": lambda: transformers.Gemma2Config(**SHAPE, sliding_window=8, attn_logit_softcapping=1.0),
}
MORE = {
    "sinks": lambda: transformers.GptOssConfig(**SHAPE, sliding_window=8, num_local_experts=2, num_experts_per_tok=2)
}
CACHE = "cache" if IS_RECENT else "past_key_values"
PADDING = {"none": slice(0), "left": slice(7), "right": slice(-7, None), "gap": slice(5, 9)}


@pytest.fixture
def build(device):
    def model(implementation, family="llama", dtype=torch.float16):
        torch.manual_seed(0)
        made = transformers.AutoModelForCausalLM.from_config(
            (FAMILIES | MORE)[family](), attn_implementation=implementation
        )
        return made.to(device, dtype).eval()

    return model


@pytest.fixture
def batch(device):
    def inputs(padding):
        ids = torch.randint(3, 64, (2, 24), generator=torch.Generator().manual_seed(0)).to(device)
        mask = torch.ones_like(ids)
        mask[1, PADDING[padding]] = 0
        return {"input_ids": ids, "attention_mask": mask}

    return inputs


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_match(family, padding, build, batch):
    inputs = batch(padding)
    ours, theirs = (build(name, family)(**inputs).logits for name in ("fused_mqa", "eager"))
    kept = inputs["attention_mask"].bool()
    assert ours.isfinite().all() and rel_error(ours[kept], theirs[kept].double()) < 0.01


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_gap_in_a_sequence(family, build, batch):
    inputs = batch("gap")
    with fallbacks() as reasons:
        ours, theirs = (build(name, family)(**inputs).logits[:, 9:] for name in ("fused_mqa", "eager"))
    assert rel_error(ours, theirs.double()) < 0.01 and len(reasons) == (family != "llama")


def scores(model, inputs, **options):
    """Of three tokens that are forced, so that a near tie cannot send two models apart."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [5]}
    return torch.stack(model.generate(**inputs, max_new_tokens=3, do_sample=False, **options).logits).double()


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_left_padding(family, build, batch):
    ours, theirs = (scores(build(name, family), batch("left")) for name in ("fused_mqa", "eager"))
    assert rel_error(ours, theirs) < 0.01


@pytest.mark.parametrize("compiled", [False, True])
def test_generate_with_a_static_cache(compiled, build, batch):
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"compile_config": config} if compiled else {"disable_compile": True}
    ours = scores(build("fused_mqa", "softcap"), batch("left"), cache_implementation="static", **options)
    assert rel_error(ours, scores(build("eager", "softcap"), batch("left"))) < 0.01


@pytest.mark.parametrize(
    ("name", "format", "padding", "least", "most"),
    [
        ("fused_mqa", None, "left", 0, 0.01),
        ("sdpa", None, "none", 0, 0.01),
        ("fused_mqa", "fp8", "left", 0.01, 0.2),
        ("fused_mqa", "fp8", "gap", 0.01, 0.2),
        ("fused_mqa", "k8v4", "left", 0.03, 0.3),
        ("fused_mqa_fp8", None, "left", 0.01, 0.3),
    ],
)
def test_generate_with_a_fused_cache_and_in_fp8(name, format, padding, least, most, build, batch):
    model = build(name)
    cache = FusedCache(model.config, 32, format=format)
    with fallbacks() as reasons:
        error = rel_error(scores(model, batch(padding), **{CACHE: cache}), scores(build("eager"), batch(padding)))
    assert least <= error < most and len(reasons) == (padding == "gap")
    assert cache.nbytes == 2 * 2 * 32 * {None: 4 * 32, "fp8": 2 * 32 + 4, "k8v4": 32 + 16 + 4}[format]


@pytest.mark.parametrize(("format", "most"), [(None, 0.01), ("int8", 0.05)])
def test_a_fused_cache_under_autocast_with_float32_weights(format, most, build, batch, device):
    model = build("fused_mqa", dtype=torch.float32)
    with torch.autocast(device, torch.float16), fallbacks() as reasons:
        ours = scores(model, batch("left"), **{CACHE: FusedCache(model.config, 32, format)})
    assert rel_error(ours, scores(build("eager", dtype=torch.float32), batch("left"))) < most and not reasons
    with pytest.raises(UnsupportedError, match="autocast"):
        scores(model, batch("left"), **{CACHE: FusedCache(model.config, 32, format)})


CHANGES = {
    "batch_repeat_interleave": lambda cache: cache.batch_repeat_interleave(2),
    "batch_select_indices": lambda cache: cache.batch_select_indices(torch.tensor([2, 0])),
    "a mask of sequences": lambda cache: cache.batch_select_indices(torch.tensor([False, True, True])),
    "reorder_cache": lambda cache: cache.reorder_cache(torch.tensor([1, 1, 0])),
    "crop": lambda cache: cache.crop(-2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(("format", "most"), [(None, 1e-9), ("fp8", 0.04), ("int8", 0.01)])
@pytest.mark.filterwarnings("ignore:a FusedCache in .* is widened")
def test_a_fused_cache_changes_as_the_default_one(format, most, change, build, draw):
    config, (prompt, token) = build("fused_mqa").config, (draw(2, 6, 1, tokens, 32) for tokens in (6, 1))
    prompt[0, ..., 3] += 20
    caches = [FusedCache(config, 8, format), transformers.DynamicCache(config=config)]
    change(caches[0])  # while it is empty
    for cache in caches:
        for layer in range(2):
            cache.update(*prompt[:, :3], layer)
        change(cache)
    ours, theirs = copy.deepcopy(caches[0]), caches[1]
    caches[0].reset()
    assert caches[0].update(*prompt[:, :1], 0)[0].shape == (1, 1, 6, 32)
    for cache in (ours, theirs):
        cache.update(*token[:, : len(theirs.layers[1].keys)], 1)
    for own, other in zip(ours, theirs, strict=True):
        assert own[0].shape == other[0].shape and max(rel_error(own[i], other[i].double()) for i in (0, 1)) < most


@pytest.mark.parametrize("family", ["llama", "sliding window"])
def test_beam_search_with_a_fused_cache(family, build, batch):
    model = build("fused_mqa", family)
    options = batch("left") | {
        "max_new_tokens": 4,
        "num_beams": 2,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ours, theirs = (model.generate(**options, **given) for given in ({CACHE: FusedCache(model.config, 32)}, {}))
    assert rel_error(torch.stack(ours.logits), torch.stack(theirs.logits).double()) < 0.01


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.filterwarnings("ignore:a FusedCache in .* is widened")
def test_backward_through_a_fused_caches_keys_raises(format, build, draw):
    cache, k = FusedCache(build("fused_mqa").config, 8, format), draw(1, 1, 3, 32).requires_grad_()
    cache.update(k, k, 0)
    keys, _ = cache.update(k, k, 0)
    with pytest.raises(UnsupportedError, match="no backward pass"):
        (keys.sum() + k.sum()).backward()


def test_an_fp8_cache_refuses_another_attention(build, batch):
    model = build("sdpa")
    with pytest.raises(UnsupportedError, match="attn_implementation"):
        scores(model, batch("none"), **{CACHE: FusedCache(model.config, 32, fp8=True)})


def test_training_with_padding(build, batch):
    inputs, gradients = batch("right"), []
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for name in ("fused_mqa", "eager"):
        model = build(name).train()
        model(**inputs, labels=labels).loss.backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad.double())
    assert rel_error(*gradients) < 0.02


LENGTHS = (9, 15, 4, 20)  # of the documents in two rows of 24 tokens
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).view(2, 24)
OFFSETS = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, *LENGTHS]).cumsum(0).int())


@pytest.mark.parametrize("family", ["softcap", "sinks"])
@pytest.mark.parametrize(
    "given", [{"position_ids": POSITIONS}, OFFSETS, OFFSETS | {"position_ids": POSITIONS}], ids=len
)
def test_packed_training_keeps_documents_apart_on_the_varlen_kernel(family, given, build, batch, device):
    if family == "sinks" and "cu_seq_lens_q" not in given and not IS_RECENT:
        pytest.skip("in older transformers gpt-oss does not give its positions to its mask")
    ids, ours, theirs = batch("none")["input_ids"], build("fused_mqa", family), build("eager", family).float()
    with mock.patch.object(plan_cache, "lookup", wraps=plan_cache.lookup) as lookup:
        logits = ours.train()(ids, use_cache=False, **{name: x.to(device) for name, x in given.items()}).logits
    assert [call.args[0].sequences for call in lookup.call_args_list] == [len(LENGTHS)] * 2
    expected = torch.cat([theirs(document[None]).logits for document in ids.flatten().split(LENGTHS)], 1)
    assert rel_error(logits.flatten(0, 1).detach(), expected[0].detach().double()) < 0.01
    for each in (logits, expected):
        each.float().square().mean().backward()
    pairs = zip(ours.model.layers[0].self_attn.parameters(), theirs.model.layers[0].self_attn.parameters(), strict=True)
    assert max(rel_error(own.grad, exact.grad.double()) for own, exact in pairs) < 0.03


@pytest.mark.parametrize(("dtype", "padding"), [(torch.float16, "right"), (torch.float32, "none")])
@torch.no_grad()
def test_offsets_hold_beside_padding_and_on_other_code(dtype, padding, build, batch):
    inputs = batch(padding)
    with fallbacks():
        ours = build("fused_mqa", dtype=dtype)(**inputs, **OFFSETS).logits[1, 4:17]
    assert rel_error(ours, build("eager")(inputs["input_ids"][1:, 4:17]).logits[0].double()) < 0.01


@torch.no_grad()
def test_offsets_that_leave_out_the_cache_are_refused(build, batch):
    model, ids = build("fused_mqa"), batch("none")["input_ids"]
    cache = {CACHE: transformers.DynamicCache()}
    model(ids, **cache)
    with pytest.raises(UnsupportedError, match="all of its keys"):
        model(ids, **cache, **OFFSETS)


@pytest.mark.parametrize("name", ["bert", "modernbert", "splinter"])  # the last does not say that it is not causal
@pytest.mark.parametrize("padding", ["none", "right"])
@torch.no_grad()
def test_an_encoder(name, padding, batch, device, without_triton):
    config = tiny_config(name, is_decoder=False, num_hidden_layers=4, local_attention=8, initializer_range=0.15)
    inputs, states = batch(padding), []
    for implementation in ("fused_mqa", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).to(device).half().eval()
        states.append(model(**inputs).last_hidden_state[inputs["attention_mask"].bool()].double())
    assert rel_error(*states) < 0.01


@pytest.mark.parametrize("padding", ["none", "left"])
@torch.no_grad()
def test_layers_that_share_keys_and_drop_queries(padding, batch, device, without_triton):
    ours, theirs = (tiny_model(tiny_config("gemma4_text"), name).to(device) for name in ("fused_mqa", "eager"))
    logits = ours.half()(**batch(padding), logits_to_keep=3).logits
    assert rel_error(logits, theirs(**batch(padding)).logits[:, -3:].double()) < 0.02


@pytest.mark.parametrize(("whole", "padding", "warnings"), [(True, "none", 0), (True, "left", 1), (False, "left", 0)])
@torch.no_grad()
def test_a_compiled_model(whole, padding, warnings, build, batch, without_triton):
    model, inputs = build("fused_mqa"), batch(padding)
    kept = inputs["attention_mask"].bool() if padding != "none" else inputs.pop("attention_mask").bool()
    for module in [model] if whole else model.model.layers:
        module.compile(fullgraph=whole, backend="eager")
    with fallbacks() as reasons:
        ours = model(**inputs).logits
    assert rel_error(ours[kept], build("eager")(**inputs).logits[kept].double()) < 0.01 and len(reasons) == warnings


def test_a_model_with_its_own_attention_is_refused_at_load_without_fallbacks():
    with pytest.raises(UnsupportedError, match="bloom models do not use"):
        tiny_model(tiny_config("bloom"), "fused_mqa")


@torch.no_grad()
def test_float32_goes_to_pytorch_and_says_so(build, batch):
    model = build("fused_mqa", dtype=torch.float32)
    with pytest.raises(UnsupportedError, match="16 bits, and FUSED_MQA_FALLBACK=0"):
        model(**batch("left"))
    with fallbacks() as reasons:
        ours = model(**batch("left")).logits
    assert len(reasons) == 1 and "16 bits" in reasons[0]
    torch.testing.assert_close(ours[:, 7:], build("sdpa", dtype=torch.float32)(**batch("left")).logits[:, 7:])


@pytest.mark.parametrize(
    "imports",
    [
        "import fused_mqa; assert 'transformers' not in sys.modules",
        "import transformers.modeling_utils, fused_mqa",
        "import fused_mqa.integrations.transformers_cache",
    ],
)
@pytest.mark.long
def test_importing_fused_mqa_registers_it_in_any_order(imports):
    code = f"import sys; {imports}; import transformers; print('fused_mqa_fp8' in transformers.AttentionInterface())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
