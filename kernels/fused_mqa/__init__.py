"""Fused multi-query attention. Tensors are [batch, seq, heads, dim]."""

from fused_mqa import reference
from fused_mqa.api import attention, attention_varlen, explain, fused_mqa_kernel
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.fallback import FallbackWarning
from fused_mqa.integrations.hook import register_with_transformers
from fused_mqa.integrations.sdpa import scaled_dot_product_attention, use_for_sdpa
from fused_mqa.kv_cache import KVCache
from fused_mqa.merge import merge_attention
from fused_mqa.precision import Choice, choose_precision, round_trip
from fused_mqa.sparse.api import explain_sparse, sparse_attention
from fused_mqa.sparse.cache import new_sparse_cache, read_sparse_cache, write_sparse_cache
from fused_mqa.step import StepPlan, plan_step
from fused_mqa.warming import warm_up

__all__ = [
    "Choice",
    "FallbackWarning",
    "KVCache",
    "KernelConfig",
    "Plan",
    "StepPlan",
    "UnsupportedError",
    "attention",
    "attention_varlen",
    "choose_precision",
    "explain",
    "explain_sparse",
    "fused_mqa_kernel",
    "merge_attention",
    "new_sparse_cache",
    "plan_step",
    "read_sparse_cache",
    "reference",
    "round_trip",
    "scaled_dot_product_attention",
    "sparse_attention",
    "use_for_sdpa",
    "warm_up",
    "write_sparse_cache",
]

register_with_transformers()
