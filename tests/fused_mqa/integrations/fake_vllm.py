"""The little of vLLM that our back ends and `fabench model` touch, around a model of one attention layer.

`test_vllm_releases.py` holds its names and signatures to those of the real releases.
"""

import enum
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace

import torch

from fused_mqa import reference
from tests.fused_mqa.integrations import fake_vllm_latent

RELEASES = ("0.26", "0.36")
PAGE, PAGES, HEADS, DIM = 16, 64, 2, 16
_OUR_SUBCLASSES = ("attention", "latent", "latent_layer", "latent_prefill", "sparse")
_registered, _current = {}, []


def config(cache_dtype="auto", dcp=1, max_num_seqs=8, additional_config=None, kv_transfer_config=None, **model):
    usual = {"dtype": torch.half, "rswa_window": None, "is_diffusion": False, "max_model_len": 1000, "use_mla": False}
    return SimpleNamespace(
        model_config=SimpleNamespace(**usual | {"hf_text_config": SimpleNamespace()} | model),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype, num_gpu_blocks=PAGES),
        parallel_config=SimpleNamespace(decode_context_parallel_size=dcp, prefill_context_parallel_size=1),
        scheduler_config=SimpleNamespace(max_num_seqs=max_num_seqs, max_num_batched_tokens=512),
        compilation_config=SimpleNamespace(static_forward_context={}),
        attention_config=SimpleNamespace(
            backend=AttentionBackendEnum.CUSTOM, backend_per_kind={}, mla_prefill_backend=None
        ),
        device_config=SimpleNamespace(device=torch.device("cuda" if torch.cuda.is_available() else "cpu")),
        additional_config=additional_config or {},
        kv_transfer_config=kv_transfer_config,
    )


@dataclass(frozen=True)
class AttentionSpec:
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype
    block_size: int = PAGE
    page_size_padded: int | None = None


@dataclass(frozen=True)
class AttentionSpec36(AttentionSpec):
    state_content_bytes: int | None = None


def spec(kv_heads, dim, v_dim, dtype, release=RELEASES[0], **others):
    return (AttentionSpec if release == "0.26" else AttentionSpec36)(kv_heads, dim, v_dim, dtype, **others)


def layer(impl, backend=None, kv_cache=None):
    """Its cache is empty until vLLM has made the builders."""
    scales = dict.fromkeys(["_k_scale", "_v_scale"], torch.tensor(1.0))
    cache = {"kv_cache": torch.tensor([]) if kv_cache is None else kv_cache, "kv_cache_dtype": impl.kv_cache_dtype}
    return SimpleNamespace(impl=impl, attn_backend=backend, **scales, **cache)


def common_metadata(q_lens, lengths, table):
    step = metadata(q_lens, lengths, table)
    offsets = {"query_start_loc": step.query_start_loc, "query_start_loc_cpu": step.query_start_loc.cpu()}
    return SimpleNamespace(**offsets, seq_lens=step.seq_lens, block_table_tensor=table)


def metadata(q_lens, lengths, table, causal=True):
    offsets = torch.tensor([0, *q_lens], device=table.device).cumsum(0).int()
    sizes = {"num_actual_tokens": sum(q_lens), "max_query_len": max(q_lens), "max_seq_len": max(lengths)}
    lengths = offsets.new_tensor(lengths)
    return SimpleNamespace(**sizes, query_start_loc=offsets, seq_lens=lengths, block_table=table, causal=causal)


def attend_each(q, cache, step, **options):
    """Request by request, in float64."""
    rows, k_and_v = [], cache.double().transpose(1, 2)
    for queries, pages, length in zip(
        q.double().tensor_split(step.query_start_loc[1:].tolist()), step.block_table, step.seq_lens, strict=False
    ):
        if len(queries):
            k, v = (
                k_and_v[pages[: -(-length // PAGE)].long()].flatten(0, 1)[None, :length].tensor_split([q.shape[2]], -1)
            )
            rows.append(reference.attention(queries[None], k, v, causal=step.causal, **options)[0])
    return torch.cat(rows)


class AttentionBackendEnum(enum.Enum):
    FLASH_ATTN_DIFFKV = "vllm.v1.attention.backends.flash_attn_diffkv.FlashAttentionDiffKVBackend"
    CUSTOM = None

    def is_overridden(self):
        return self in _registered

    def get_path(self, include_classname=True):
        return _registered.get(self, self.value)

    def get_class(self):
        return resolve_name(self.get_path())


def register_backend(backend, class_path=None, is_mamba=False):
    _registered[backend] = class_path


def triton_reshape_and_cache_flash_diffkv(key, value, kv_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
    kv_cache[slot_mapping // PAGE, slot_mapping % PAGE] = torch.cat([key, value], -1)


class FlashAttentionImpl:
    vllm_flash_attn_version = 3

    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype,
        logits_soft_cap=None, attn_type="decoder", kv_sharing_target_layer_name=None, sinks=None,
    ):  # fmt: skip
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.alibi_slopes, self.logits_soft_cap = scale, alibi_slopes, logits_soft_cap or 0
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.attn_type, self.sinks, self.supports_quant_query_input = attn_type, sinks, True
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        kv_cache[slot_mapping // PAGE, :, slot_mapping % PAGE] = torch.stack([key, value], -2).flatten(-2)

    def forward(
        self, layer, query, key, value, kv_cache, attn_metadata, output, output_scale=None, output_block_scale=None
    ):
        return output.copy_(attend_each(query, kv_cache, attn_metadata, softmax_scale=self.scale))


class FlashAttentionBackend:
    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype):
        return kv_cache_dtype in (None, "auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


class FlashAttentionBackend26(FlashAttentionBackend):
    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return 0, 2, 1, 3


class FlashAttentionDiffKVBackend:
    @staticmethod
    def get_name():
        return "FLASH_ATTN_DIFFKV"


class FlashAttentionMetadataBuilder:
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        self.aot_schedule = True

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class MultipleOf:
    def __init__(self, base):
        self.base = base


class LLM:
    """It is also its own `llm_engine`. `alibi` in the model's config gives its layer slopes."""

    def __init__(self, model, attention_config, max_num_batched_tokens, num_gpu_blocks_override=None, **arguments):
        fields = json.loads(Path(model, "config.json").read_text())
        assert fields["architectures"] and not arguments["enable_prefix_caching"]
        self.llm_engine = self.model_config = self
        self.vllm_config, self._budget, self._requests = config(), max_num_batched_tokens, {}
        implementation, cache_type = FlashAttentionImpl, arguments.get("kv_cache_dtype", "auto")
        _current[:] = [self.vllm_config]
        if attention_config["backend"] == "CUSTOM":
            implementation = AttentionBackendEnum.CUSTOM.get_class().get_impl_cls()
            self.vllm_config.cache_config.num_gpu_blocks = num_gpu_blocks_override or PAGES - 1
        self._model = torch.nn.Embedding(fields["vocab_size"], (HEADS + 2) * DIM, dtype=torch.half).requires_grad_(
            False
        )
        self._model.weight.zero_()
        self._model.attn_backend = None
        self._model.impl = implementation(HEADS, DIM, 0.25, 1, fields.get("alibi"), None, cache_type, None, "decoder")
        self._cache = torch.full((PAGES, 1, PAGE, 2 * DIM), torch.nan, dtype=torch.half)
        if cache_type == "int8_per_token_head":
            self._cache = torch.full((PAGES, 1, PAGE, 2 * DIM + 8), -1, dtype=torch.int8)

    def apply_model(self, function):
        return [function(self._model)]

    def get_vocab_size(self):
        return self._model.num_embeddings

    def add_request(self, name, prompt, sampling):
        pages = torch.arange(8, dtype=torch.int32) + 8 * len(self._requests)
        tokens = [*prompt["prompt_token_ids"]]
        end = len(tokens) + sampling.max_tokens
        self._requests[name] = SimpleNamespace(tokens=tokens, done=0, end=end, pages=pages, sampling=vars(sampling))

    def has_unfinished_requests(self):
        return bool(self._requests)

    def step(self):
        chosen, budget = {}, self._budget
        for name, request in self._requests.items():
            if budget:
                chosen[name] = min(budget, len(request.tokens) - request.done)
                budget -= chosen[name]
        requests, queries = [self._requests[name] for name in chosen], []
        for request, count in zip(requests, chosen.values(), strict=True):
            at, request.done = torch.arange(request.done, request.done + count), request.done + count
            qkv = 50 * self._model(torch.tensor(request.tokens)[at])
            k, v = qkv[:, None, HEADS * DIM :].chunk(2, -1)
            slots = request.pages[at // PAGE].long() * PAGE + at % PAGE
            self._model.impl.do_kv_cache_update(self._model, k, v, self._cache, slots)
            queries.append(qkv[:, : HEADS * DIM].unflatten(1, (HEADS, DIM)))
        table = torch.stack([request.pages for request in requests])
        step, q = metadata([*chosen.values()], [request.done for request in requests], table), torch.cat(queries)
        out = self._model.impl.forward(self._model, q, None, None, self._cache, step, output=torch.empty_like(q))
        logits = out[step.query_start_loc[1:] - 1].flatten(1).float() @ self._model.weight[:, : HEADS * DIM].T.float()
        return [output for each in zip(chosen, logits, strict=True) if (output := self._sample(*each))]

    def _sample(self, name, logits):
        request = self._requests[name]
        if request.done < len(request.tokens):
            return None
        request.tokens += request.sampling.get("allowed_token_ids") or [int(logits.argmax())]
        if len(request.tokens) == request.end:
            del self._requests[name]
        wanted = request.sampling.get("logprob_token_ids")
        logprobs = wanted and [{each: SimpleNamespace(logprob=float(logits[each])) for each in wanted}]
        return SimpleNamespace(
            request_id=name, outputs=[SimpleNamespace(token_ids=request.tokens[-1:], logprobs=logprobs)]
        )


def modules(release):
    """The members of each module that our back ends import."""
    return fake_vllm_latent.modules(release) | {
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.config": {
            "get_current_vllm_config": lambda: _current[0],
            "get_current_vllm_config_or_none": lambda: _current[0],
        },
        "vllm.v1.attention.backend": {
            "AttentionCGSupport": SimpleNamespace(UNIFORM_BATCH=2),
            "AttentionType": SimpleNamespace(DECODER="decoder"),
            "MultipleOf": MultipleOf,
        },
        "vllm.v1.attention.backends.flash_attn": {
            "FlashAttentionBackend": FlashAttentionBackend26 if release == "0.26" else FlashAttentionBackend,
            "FlashAttentionImpl": FlashAttentionImpl,
            "FlashAttentionMetadataBuilder": FlashAttentionMetadataBuilder,
        },
        "vllm.v1.attention.backends.flash_attn_diffkv": {"FlashAttentionDiffKVBackend": FlashAttentionDiffKVBackend},
        "vllm.v1.attention.backends.registry": {
            "AttentionBackendEnum": AttentionBackendEnum,
            "register_backend": register_backend,
        },
        "vllm.v1.attention.ops.triton_reshape_and_cache_flash": {
            "triton_reshape_and_cache_flash_diffkv": triton_reshape_and_cache_flash_diffkv
        },
    }


def install(set_module=sys.modules.__setitem__, current=None, release=RELEASES[0]):
    """`current` is the config under which layers are built outside an `LLM`."""
    _registered.clear()
    _current[:] = [current]
    kinds = SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA=1))
    top = {"LLM": LLM, "SamplingParams": SimpleNamespace, "sampling_params": kinds, "__version__": "0.0"}
    made = {}

    def module(name):
        if name not in made:
            set_module(name, made.setdefault(name, ModuleType(name)))
            parent, _, own = name.rpartition(".")
            if parent:
                setattr(module(parent), own, made[name])
        return made[name]

    for name, members in (modules(release) | {"vllm": top}).items():
        vars(module(name)).update(members)
    for name in _OUR_SUBCLASSES:  # which are then made anew, from this release's classes
        if sys.modules.pop(f"fused_mqa.integrations.vllm.{name}", None):
            delattr(sys.modules["fused_mqa.integrations.vllm"], name)
    return _registered
