"""The built-in kernels."""

from dataclasses import dataclass, field
from typing import Any

TILE_KEYS = (
    *("block_q", "block_k", "block_v", "prefetch", "num_warpgroups"),
    *("pingpong", "persistent", "pack_gqa", "path", "num_splits"),
)
_16_BIT_KEYS = (*TILE_KEYS, "deterministic")
_ROTATING_KEYS = (*TILE_KEYS, "incoherent", "seed", "iterations")
_8_BIT_KEYS = (*_ROTATING_KEYS, "qk_int8")


@dataclass(frozen=True)
class Kernel:
    name: str
    contender: str  # `module:Class` under fabench.contenders
    own: bool = False  # of fused_mqa; the others are peers
    eight_bit: bool = False  # both of its products, or its whole cache, have 8 bits or fewer
    compiles: bool = False  # a peer that compiles at its first call, into a cache on disk
    options: tuple[str, ...] = ()  # the keys that a suite may set beside `use`
    preset: dict[str, Any] = field(default_factory=dict)  # options that the name stands for
    cache_format: str | None = None  # of the `KVCache` that it fills
    only_caches: bool = False  # without a cache it is `fused`
    sparse: str | None = None  # the contender for chosen keys, where that is another


def _over_codes(name: str, cache_format: str) -> Kernel:
    traits: dict[str, Any] = {"own": True, "eight_bit": True, "only_caches": True, "options": _ROTATING_KEYS}
    return Kernel(name, "fused_cache:FusedCodes", cache_format=cache_format, **traits)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("fused", "fused:Fused", own=True, options=_16_BIT_KEYS, sparse="sparse:FusedSparse"),
        Kernel(
            "fused-fp8",
            "fused:FusedFp8",
            own=True,
            eight_bit=True,
            options=(*_8_BIT_KEYS, "cache_bytes"),
            cache_format="fp8",
            sparse="sparse:FusedSparseBytes",
        ),
        Kernel("fused-int8", "fused:FusedFp8", own=True, eight_bit=True, options=_8_BIT_KEYS, preset={"qk_int8": True}),
        Kernel("fused-qk8", "fused:FusedQk8", own=True, options=_ROTATING_KEYS),
        _over_codes("fused-kv8", "int8"),
        _over_codes("fused-k8v4", "k8v4"),
        _over_codes("fused-kv4", "int4"),
        Kernel(
            "portable",
            "fused:Fused",
            own=True,
            options=_16_BIT_KEYS,
            preset={"path": "portable"},
            sparse="sparse:FusedSparse",
        ),
        Kernel(
            "portable-fp8",
            "fused:FusedFp8",
            own=True,
            eight_bit=True,
            options=(*_8_BIT_KEYS, "cache_bytes"),
            preset={"path": "portable"},
            sparse="sparse:FusedSparseBytes",
        ),
        Kernel("fa3", "fa3:Fa3", options=("cache_seqlens",)),
        Kernel("fa3-fp8", "fa3:Fa3Fp8", eight_bit=True, options=("cache_seqlens",)),
        Kernel("vllm-fa3", "vllm_fa3:VllmFa3", sparse="sparse_peers:VllmFa3Sparse"),
        Kernel("vllm-fa3-fp8", "vllm_fa3:VllmFa3Fp8", eight_bit=True),
        Kernel("flashmla", "flashmla:FlashMla", sparse="sparse_peers:FlashMlaSparse"),
        Kernel("flashmla-fp8", "sparse_peers:FlashMlaSparseBytes", eight_bit=True),
        Kernel("fa4", "fa4:Fa4", compiles=True, options=("deterministic",)),
        Kernel("flashinfer", "flashinfer:FlashInfer", compiles=True, options=("backend",)),
        Kernel("flashinfer-fp8", "flashinfer:FlashInferFp8", eight_bit=True, compiles=True),
        Kernel("flex", "flex:Flex", options=("autotune",)),
        Kernel("cudnn", "sdpa:Cudnn"),
        Kernel("fa2", "sdpa:Fa2"),
        Kernel("sdpa", "sdpa:Sdpa"),
        Kernel("reference", "reference:Reference"),
    )
}
