"""The stand-in's classes for dense and sparse latent attention. Those that end in 26 or 36 are one release's."""

import enum
from dataclasses import dataclass
from types import SimpleNamespace

_registered = {}


class MLAPrefillBackendEnum(enum.Enum):
    FLASH_ATTN = "vllm.v1.attention.backends.mla.prefill.flash_attn.FlashAttnPrefillBackend"
    CUSTOM = None

    def is_overridden(self):
        return self in _registered

    def get_path(self):
        return _registered.get(self, self.value)


def register_mla_prefill_backend(backend, class_path=None):
    _registered[backend] = class_path


class MLAPrefillBackend:
    def __init__(self, num_heads, scale, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, vllm_config):
        self.num_heads, self.scale, self.v_head_dim, self.vllm_config = num_heads, scale, v_head_dim, vllm_config
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim

    def prepare_metadata(self, prefill_metadata):
        self._prefill_metadata = prefill_metadata


def prefill_metadata(offsets, longest, chunked_context=None):
    return SimpleNamespace(query_start_loc=offsets, max_query_len=longest, chunked_context=chunked_context)


def context26(key_offsets, longest):
    """Each has a row for every part of the earlier tokens."""
    return SimpleNamespace(cu_seq_lens=key_offsets, max_seq_lens=longest)


def context36(offsets, longest, key_offsets, longest_keys):
    """One part of the earlier tokens, with the queries that see it."""
    queries = {"query_start_loc": offsets, "max_query_len": longest}
    return SimpleNamespace(**queries, cu_seq_lens=key_offsets, max_seq_len=longest_keys)


def sparse_metadata(requests, table):
    return SimpleNamespace(req_id_per_token=requests, block_table=table)


class MLACommonBackend:
    @classmethod
    def is_mla(cls):
        return True


class MLACommonBackend26(MLACommonBackend):
    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return 0, 1, 2


@dataclass
class MLACommonDecodeMetadata:
    block_table: object
    seq_lens: object
    dcp_tot_seq_lens: object


class MLACommonMetadataBuilder:
    def __init__(
        self, kv_cache_spec, layer_names, vllm_config, device, metadata_cls=None, supports_dcp_with_varlen=False
    ):
        self.kv_cache_spec = kv_cache_spec

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        """Of a step in which every request is short."""
        step = common_attn_metadata
        decode = self._build_decode(
            block_table_tensor=step.block_table_tensor,
            seq_lens_device=step.seq_lens,
            max_seq_len=int(step.seq_lens.max()),
            query_start_loc_cpu=step.query_start_loc_cpu,
            query_start_loc_device=step.query_start_loc,
            num_decode_tokens=int(step.query_start_loc_cpu[-1]),
            dcp_tot_seq_lens_device=None,
        )
        return SimpleNamespace(decode=decode)


class FlashAttnMLASparseMetadataBuilder:
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        self.kv_cache_spec = kv_cache_spec

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


def _keep(impl, arguments):
    for name in ("num_heads", "head_size", "scale", "kv_cache_dtype", "kv_lora_rank", "topk_indices_buffer"):
        if name in arguments:
            setattr(impl, name, arguments[name])


class MLACommonImpl:
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap,
        attn_type, kv_sharing_target_layer_name, q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim,
        qk_head_dim, v_head_dim, kv_b_proj, indexer=None, q_pad_num_heads=None,
    ):  # fmt: skip
        _keep(self, locals())
        self.supports_quant_query_input = True


class SparseMLACommonImpl26:
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap,
        attn_type, kv_sharing_target_layer_name, q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim,
        qk_head_dim, v_head_dim, kv_b_proj, indexer=None, topk_indices_buffer=None, q_pad_num_heads=None,
    ):  # fmt: skip
        _keep(self, locals())


class SparseMLACommonImpl36:
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap,
        attn_type, kv_sharing_target_layer_name, q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim,
        qk_head_dim, v_head_dim, kv_b_proj, indexer=None, topk_indices_buffer=None, index_group_builder=None,
        q_pad_num_heads=None,
    ):  # fmt: skip
        _keep(self, locals())


def layer_arguments(heads, **others):
    """What vLLM builds an implementation with, at DeepSeek's widths."""
    absent = "alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "kv_b_proj"
    widths = {"head_size": 576, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
    widths |= {"qk_rope_head_dim": 64, "qk_head_dim": 192, "v_head_dim": 128}
    usual = {"num_heads": heads, "scale": 0.07, "num_kv_heads": 1, "kv_cache_dtype": "auto", "attn_type": "decoder"}
    return dict.fromkeys(absent) | widths | usual | others


def modules(release):
    _registered.clear()
    is_old = release == "0.26"
    return {
        "vllm.model_executor.layers.attention.mla_attention": {
            "MLACommonBackend": MLACommonBackend26 if is_old else MLACommonBackend,
            "MLACommonDecodeMetadata": MLACommonDecodeMetadata,
            "MLACommonImpl": MLACommonImpl,
            "MLACommonMetadataBuilder": MLACommonMetadataBuilder,
            "QueryLenSupport": SimpleNamespace(VARLEN="varlen"),
        },
        "vllm.model_executor.layers.attention.sparse_mla_attention": {
            "SparseMLACommonImpl": SparseMLACommonImpl26 if is_old else SparseMLACommonImpl36
        },
        "vllm.v1.attention.backends.mla.flashattn_mla_sparse": {
            "FlashAttnMLASparseMetadataBuilder": FlashAttnMLASparseMetadataBuilder
        },
        "vllm.v1.attention.backends.mla.prefill.base": {"MLAPrefillBackend": MLAPrefillBackend},
        "vllm.v1.attention.backends.mla.prefill.registry": {
            "MLAPrefillBackendEnum": MLAPrefillBackendEnum,
            "register_mla_prefill_backend": register_mla_prefill_backend,
        },
    }
