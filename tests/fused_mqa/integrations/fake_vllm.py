"""The little of vLLM that our back end and `fabench model` touch, around a model of one attention layer."""

import enum
import json
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace

import torch

from fused_mqa import reference

PAGE, PAGES, HEADS, DIM = 16, 64, 2, 16
_registered, _current = {}, []


def config(cache_dtype="auto", dcp=1, max_num_seqs=8, additional_config=None, **model):
    return SimpleNamespace(
        model_config=SimpleNamespace(
            **{"dtype": torch.half, "rswa_window": None, "is_diffusion": False, "max_model_len": 1000} | model
        ),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype, num_gpu_blocks=PAGES),
        parallel_config=SimpleNamespace(decode_context_parallel_size=dcp),
        scheduler_config=SimpleNamespace(max_num_seqs=max_num_seqs, max_num_batched_tokens=512),
        compilation_config=SimpleNamespace(static_forward_context={}),
        additional_config=additional_config or {},
    )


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
            k, v = k_and_v[pages[: -(-length // PAGE)].long()].flatten(0, 1)[None, :length].chunk(2, -1)
            rows.append(reference.attention(queries[None], k, v, causal=step.causal, **options)[0])
    return torch.cat(rows)


class AttentionBackendEnum(enum.Enum):
    CUSTOM = None

    def is_overridden(self):
        return self in _registered


class FlashAttentionImpl:
    vllm_flash_attn_version = 3

    def __init__(self, heads, dim, scale, kv_heads, alibi, window, cache_type, softcap, kind, shared=None, sinks=None):
        self.num_heads, self.head_size, self.num_kv_heads, self.kv_cache_dtype = heads, dim, kv_heads, cache_type
        self.scale, self.alibi_slopes, self.logits_soft_cap = scale, alibi, softcap or 0
        self.sliding_window = (-1, -1) if window is None else (window - 1, 0)
        self.attn_type, self.sinks, self.supports_quant_query_input = kind, sinks, True

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output):
        return output.copy_(attend_each(query, kv_cache, attn_metadata, softmax_scale=self.scale))


class FlashAttentionBackend:
    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size):
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order():
        return 0, 2, 1, 3


class FlashAttentionMetadataBuilder:
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        self.aot_schedule = True


class LLM:
    """It is also its own `llm_engine`. `alibi` in the model's config gives its layer slopes."""

    def __init__(self, model, attention_config, max_num_batched_tokens, num_gpu_blocks_override=None, **arguments):
        fields = json.loads(Path(model, "config.json").read_text())
        assert fields["architectures"] and not arguments["enable_prefix_caching"]
        self.llm_engine = self.model_config = self
        self.vllm_config, self._budget, self._requests = config(), max_num_batched_tokens, {}
        implementation = FlashAttentionImpl
        if attention_config["backend"] == "CUSTOM":
            implementation = resolve_name(_registered[AttentionBackendEnum.CUSTOM]).get_impl_cls()
            self.vllm_config.cache_config.num_gpu_blocks = num_gpu_blocks_override or PAGES - 1
        _current[:] = [self.vllm_config]
        self._model = torch.nn.Embedding(fields["vocab_size"], (HEADS + 2) * DIM, dtype=torch.half).requires_grad_(
            False
        )
        self._model.weight.zero_()
        self._model.attn_backend = None
        self._model.impl = implementation(HEADS, DIM, 0.25, 1, fields.get("alibi"), None, "auto", None, "decoder")
        self._cache = torch.full((PAGES, 1, PAGE, 2 * DIM), torch.nan, dtype=torch.half)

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
            self._cache[request.pages[at // PAGE], 0, at % PAGE] = qkv[:, HEADS * DIM :]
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


def install(set_module=sys.modules.__setitem__, current=None):
    """`current` is the config under which layers are built outside an `LLM`."""
    _registered.clear()
    _current[:] = [current]
    flash_attn = {x.__name__: x for x in (FlashAttentionImpl, FlashAttentionBackend, FlashAttentionMetadataBuilder)}
    kinds = SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA=1))
    modules = {
        "vllm": {"LLM": LLM, "SamplingParams": SimpleNamespace, "sampling_params": kinds, "__version__": "0.0"},
        "vllm.config": {"get_current_vllm_config": lambda: _current[0]},
        "vllm.v1.attention.backend": {
            "AttentionCGSupport": SimpleNamespace(UNIFORM_BATCH=2),
            "AttentionType": SimpleNamespace(DECODER="decoder"),
        },
        "vllm.v1.attention.backends": {"flash_attn": SimpleNamespace(**flash_attn)},
        "vllm.v1.attention.backends.registry": {
            "AttentionBackendEnum": AttentionBackendEnum,
            "register_backend": _registered.__setitem__,
        },
    }
    for name, members in modules.items():
        module = ModuleType(name)
        vars(module).update(members)
        set_module(name, module)
    return _registered
