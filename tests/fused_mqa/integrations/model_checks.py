"""One tiny model in float16 on our attention, against its own eager attention in float32."""

import copy
import inspect
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from fused_mqa import UnsupportedError
from fused_mqa.dispatch import plan_cache
from fused_mqa.integrations.transformers_cache import FusedCache
from tests.fused_mqa.integrations.fallbacks import fallbacks
from tests.fused_mqa.integrations.tiny_models import VOCABULARY, tiny_model

LENGTH = 20  # more than the decode kernel takes, and than three windows or chunks
KERNELS, ELSEWHERE, NO_ATTENTION, REFUSED, INAPPLICABLE = "kernels", "elsewhere", "no attention", "refused", "n/a"
WRONG, SILENT, CRASHED = FAULTS = "wrong", "elsewhere, in silence", "crashed"
_FP16, _FP8 = 0.01, 0.2
# Rounding can change a model's choice of experts or of keys on one text. A fault of ours shows on every text.
_TEXTS = 4


class Outcome(NamedTuple):
    kind: str
    reason: str = ""
    error: float | None = None
    tolerance: float | None = None


def batch(device, padding=slice(0), seed=0):
    ids = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(seed)).to(device)
    mask = torch.ones_like(ids)
    mask[1, padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def forward(model, seed=0, padding=slice(0)):
    inputs = batch(model.device, padding, seed)
    return model(**inputs).logits[:, -LENGTH:][inputs["attention_mask"].bool()]


def padded_forward(model, seed=0):
    return forward(model, seed, slice(-5, None))


def padded_reference(model, seed=0):
    """A query that is padding gets 0 from our kernels, as from FlashAttention, and that must not matter."""
    inputs, logits = batch(model.device, slice(-5, None), seed), padded_forward(model, seed)
    inputs["input_ids"][1, -5:] = 3
    if distance(model(**inputs).logits[:, -LENGTH:][inputs["attention_mask"].bool()], logits) > 0.1:
        raise ValueError("its logits depend on the tokens of the padding")
    return logits


def packed(model, seed=0):
    positions = torch.tensor([[*range(9), *range(11)], [*range(3), *range(17)]], device=model.device)
    return model(batch(model.device, seed=seed)["input_ids"], position_ids=positions, use_cache=False).logits


def generate(model, seed=0, padding=slice(5), **options):
    """The tokens are forced, so that a near tie cannot send two models apart. The prompt's logits are left out."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [50]}
    options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True}
    return torch.stack(model.generate(**batch(model.device, padding, seed), **options).logits[1:])


def with_fused_cache(model, seed=0, fp8=False, **options):
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return generate(model, seed, **{keyword: FusedCache(model.config, 64, fp8=fp8)}, **options)


# What runs on our attention, and on the eager one.
CHECKS = {
    "forward": (forward,) * 2,
    "padded forward": (padded_forward, padded_reference),
    "packed forward": (packed,) * 2,
    "generate": (generate,) * 2,
    "static cache": (partial(generate, cache_implementation="static", disable_compile=True),) * 2,
    "FusedCache": (with_fused_cache, generate),
    "FP8 FusedCache": (partial(with_fused_cache, fp8=True), generate),
}


def distance(logits, expected):
    """The worst of the tokens, so that no fault hides in an average."""
    finite = expected.isfinite()
    logits, expected = logits.double().where(finite, 0), expected.double().where(finite, 0)
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max())


@torch.no_grad()
def check_model(config, device="cpu", checks=CHECKS):
    """Raises if the model cannot be built, or cannot run on its eager attention."""
    exact = tiny_model(config, "eager").to(device)
    forward(exact)
    rounded = copy.deepcopy(exact).half()
    try:
        forward(rounded)
    except RuntimeError:  # parts of it need float32
        rounded = exact
    try:
        with fallbacks() as at_load:
            ours = tiny_model(config, "fused_mqa").to(device, rounded.dtype)
    except Exception as fault:
        return dict.fromkeys(checks, Outcome(CRASHED, first_line(fault)))
    outcomes = {}
    for name in checks:
        for seed in range(_TEXTS):
            outcomes[name] = _check(name, seed, ours, exact, rounded, at_load)
            if outcomes[name].kind != WRONG:
                break
    return outcomes


def _check(name, seed, ours, exact, rounded, at_load):
    run, run_eager = (partial(function, seed=seed) for function in CHECKS[name])
    try:
        expected = run_eager(exact)
        noise = distance(run_eager(rounded), expected)
    except Exception as error:
        return Outcome(INAPPLICABLE, first_line(error))
    try:
        with fallbacks() as reasons, mock.patch.object(plan_cache, "lookup", wraps=plan_cache.lookup) as lookup:
            error = distance(run(ours), expected)
    except UnsupportedError as refusal:
        return Outcome(REFUSED, str(refusal))
    except Exception as fault:
        is_models_refusal = isinstance(fault, ValueError) and "FusedCache" in name and "cache" in str(fault)
        return Outcome(REFUSED if is_models_refusal else CRASHED, first_line(fault))
    tolerance = max(_FP8 if "FP8" in name else _FP16, 3 * noise if noise < 0.05 else 0)
    if not error < tolerance:
        kind = WRONG
    elif any("hands attention" in reason for reason in at_load + reasons):
        kind = ELSEWHERE
    elif any(call.args[0].q is not None for call in lookup.call_args_list):
        kind = KERNELS
    else:
        kind = SILENT if any("Attention" in type(module).__name__ for module in ours.modules()) else NO_ATTENTION
    return Outcome(kind, "; ".join(at_load + reasons), error, tolerance)


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
