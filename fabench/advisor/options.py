"""The kernels and caches that can serve a model, and how vLLM 0.26 is told to use each."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fabench.catalogue import KERNELS
from fabench.catalogue.precisions import PRECISIONS
from fabench.serving.configs import LayerShape
from fabench.suite import Case

OURS = "fused"
# Of these, the first that ran is what speedups are over.
REFERENCES = ("vllm-fa3", "fa3", "flashinfer", "fa4", OURS)
_CODE_BITS = {name: precision.code_bits for name, precision in PRECISIONS.items() if precision.code_bits}
_WIDEST_8_BIT_HEAD = 256
_SCALE_BYTES = 4  # of an integer format, for each token and KV head
_SPARSE_FP8, _SPARSE_FP8_BYTES = "fp8_ds_mla", 656  # vLLM's name for the format, and a token's bytes


class Group(NamedTuple):
    """One workload: the kernels that read the same tensors."""

    name: str
    keys: dict[str, Any]
    kernels: tuple[str, ...]


_16_BIT = Group("16-bit", {"kv_layout": "interleaved"}, (OURS, "fused-fp8", *REFERENCES[:-1]))
_FP8 = Group(
    "fp8",
    {"kv_layout": "interleaved", "kv_dtype": "e4m3"},
    (OURS, "fused-fp8", "vllm-fa3-fp8", "fa3-fp8", "flashinfer"),
)
_INTEGER = Group("integer", {}, ("fused-kv8", "fused-k8v4", "fused-kv4"))
_LATENT = [Group("16-bit", {}, (OURS, "vllm-fa3", "fa3", "flashinfer")), Group("fp8", {"kv_dtype": "e4m3"}, (OURS,))]
_SPARSE = Group("sparse", {}, (OURS, "fused-fp8", "vllm-fa3", "flashmla", "flashmla-fp8"))


def groups_for(shapes: Collection[LayerShape], chosen: Sequence[str] = (), is_sparse: bool = False) -> list[Group]:
    """Without the caches that some layer cannot have. With `chosen`, only those kernels and `fused`."""
    if is_sparse:
        groups = [_SPARSE]
    elif any(shape.latent for shape in shapes):
        groups = _LATENT
    elif any(shape.head_dim > _WIDEST_8_BIT_HEAD for shape in shapes):
        groups = [_16_BIT._replace(kernels=(OURS, *REFERENCES[:-1]))]
    else:
        groups = [_16_BIT, _FP8, *([] if any(shape.head_dim_v for shape in shapes) else [_INTEGER])]
    kept = [tuple(name for name in each.kernels if not chosen or name in (OURS, *chosen)) for each in groups]
    return [group._replace(kernels=kernels) for group, kernels in zip(groups, kept, strict=True) if kernels]


def cache_format(case: Case, kernel: str) -> str:
    """Such as `bf16`, `fp8` or `int8`."""
    if case.topk and KERNELS[kernel].eight_bit:
        return _SPARSE_FP8
    return str(KERNELS[kernel].cache_format) if KERNELS[kernel].only_caches else "fp8" if case.kv_dtype else case.dtype


def token_bytes(shape: LayerShape) -> dict[str, float]:
    """Of one token in one layer's cache, by format."""
    sizes: dict[str, float] = dict.fromkeys(("fp16", "bf16"), 2 * shape.cached_values) | {"fp8": shape.cached_values}
    for name, (k_bits, v_bits) in _CODE_BITS.items():
        sizes[name] = shape.kv_heads * ((shape.head_dim * k_bits + shape.v_dim * v_bits) / 8 + _SCALE_BYTES)
    return sizes | ({_SPARSE_FP8: _SPARSE_FP8_BYTES} if shape.latent else {})


class Offer(NamedTuple):
    flags: tuple[str, ...] = ()  # none if vLLM cannot be told to run it
    remark: str = ""  # why not, or what differs there


def vllm_offer(kernel: str, cache: str, cases: Sequence[Case]) -> Offer:
    is_latent, is_ours = any(case.latent for case in cases), KERNELS[kernel].own
    if cache == "int8":
        remark = "In vLLM its keys are not centred, so a large offset that they all share raises the error."
        return Offer(("--attention-backend", "CUSTOM", "--kv-cache-dtype", "int8_per_token_head"), remark)
    if cache in _CODE_BITS:
        return Offer(remark=f"No engine offers this {cache} cache; only `fused_mqa.KVCache` has it.")
    if kernel in ("fa3", "fa3-fp8", "fa4"):
        return Offer(remark="vLLM does not run this package, but a build of its own.")
    if any(case.topk for case in cases):
        backend = "CUSTOM" if is_ours else "FLASH_ATTN_MLA_SPARSE" if kernel == "vllm-fa3" else "FLASHMLA_SPARSE"
        return Offer(("--attention-backend", backend, *("--kv-cache-dtype", cache) * (cache == _SPARSE_FP8)))
    if is_latent and (cache == "fp8" or kernel == "flashinfer"):
        return Offer(remark=f"No engine offers it over a latent cache in {cache}.")
    if is_latent:
        return Offer(("--attention-backend", "CUSTOM" if is_ours else "FLASH_ATTN_MLA"))
    if any((case.head_dim_v and not is_ours) or case.head_dim > _WIDEST_8_BIT_HEAD for case in cases):
        if kernel.startswith("vllm-fa3"):
            return Offer(remark="vLLM chooses a back end by itself for a model with such heads.")
        return Offer(remark="No engine offers it for a model with such heads.")
    stored = ("--kv-cache-dtype", "fp8") if cache == "fp8" else ()
    if is_ours:
        chunks = ("--additional-config", '{"fused_mqa_fp8": true}') if KERNELS[kernel].eight_bit else ()
        return Offer(("--attention-backend", "CUSTOM", *stored, *chunks))
    if kernel == "flashinfer":
        wide_q = ("--attention-config", '{"disable_flashinfer_q_quantization": true}') if stored else ()
        remark = "vLLM chooses among FlashInfer's kernels by its own rules, where fabench took the fastest."
        return Offer(("--attention-backend", "FLASHINFER", *stored, *wide_q), remark)
    return Offer(("--attention-backend", "FLASH_ATTN", *stored))
