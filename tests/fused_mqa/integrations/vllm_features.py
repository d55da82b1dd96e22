"""Tiny models with seeded weights, one for each feature of our vLLM back ends, and the engines that serve each.

`python -m tests.fused_mqa.integrations.vllm_features FEATURE MODE FOLDER` runs a feature's engines in a real vLLM, one
after the other, and writes what each gave to FOLDER/ENGINE.json.
"""

import gc
import json
import os
import random
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from fabench import vllm_plugin
from fabench.models.loopback import LOOPBACK, keep_store_in_memory

NEW_TOKENS, VOCABULARY = 12, 512
LOCAL = LOOPBACK | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
_LLAMA = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "hidden_act": "silu"},
    **{"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": VOCABULARY},
    **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 4096},
    **{"rms_norm_eps": 1e-6, "tie_word_embeddings": False},
}
_GRANITE = _LLAMA | {"architectures": ["GraniteForCausalLM"], "model_type": "granite", "attention_multiplier": 0.05}
# vLLM reads MiMo's keys from any type of config, and not every transformers knows MiMo's own.
_MIMO = _LLAMA | {
    **{"architectures": ["MiMoV2FlashForCausalLM"], "hybrid_layer_pattern": [1, 0], "layernorm_epsilon": 1e-6},
    **{"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128, "swa_num_attention_heads": 16},
    **{"swa_num_key_value_heads": 2, "sliding_window_size": 40, "add_swa_attention_sink_bias": True},
}
_V3 = {name: x for name, x in _LLAMA.items() if name != "head_dim"} | {
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_key_value_heads": 16},
    **{"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "first_k_dense_replace": 2,  # so that no layer has experts
}
_V32 = _V3 | {
    **{"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"},
    **{"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
}
_USUAL = {
    **{"dtype": "bfloat16", "load_format": "seeded", "skip_tokenizer_init": True, "enable_prefix_caching": True},
    **{"max_model_len": 3072, "max_num_seqs": 4, "max_num_batched_tokens": 1024, "disable_log_stats": False},
    # With the cache's size given, no engine measures the memory while others take theirs.
    **{"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 2**27},
    "kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
}
MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
}


class Feature(NamedTuple):
    config: dict
    theirs: str
    """The back end of vLLM's own that ours is compared with."""
    arguments: dict = {}  # noqa: RUF012
    prompts: tuple = (5, 1300, 150, 60)
    """Steps then mix chunks of long prompts, whole short ones and single tokens."""
    drafts: int = 0
    unrounded: str = ""
    """Over a cache that the two round differently, the back end of a third engine in 16 bits."""


_SPARSE_PROMPTS = (5, 2600, 150, 600)  # one has more keys than the indexer chooses
FEATURES = {
    "sparse": Feature(_V32, "FLASH_ATTN_MLA_SPARSE", prompts=_SPARSE_PROMPTS),
    "sparse_fp8": Feature(_V32, "FLASHMLA_SPARSE", {"kv_cache_dtype": "fp8_ds_mla"}, _SPARSE_PROMPTS),
    "int8": Feature(_LLAMA, "TRITON_ATTN", {"kv_cache_dtype": "int8_per_token_head"}, unrounded="FLASH_ATTN"),
    "latent": Feature(_V3, "FLASH_ATTN_MLA"),
    "window_with_sinks": Feature(_MIMO, "TRITON_ATTN_DIFFKV"),
    "drafts": Feature(_LLAMA, "FLASH_ATTN", drafts=3),
    "transformers": Feature(_GRANITE, "FLASH_ATTN", {"model_impl": "transformers"}),
}


def engines_of(feature):
    """By name: the back end, and further arguments."""
    engines = {"ours": ("CUSTOM", feature.arguments), "theirs": (feature.theirs, feature.arguments)}
    return engines | ({"unrounded": (feature.unrounded, {})} if feature.unrounded else {})


@torch.no_grad()
def seed_weights(model):
    """vLLM's dummy weights make attention uniform. With these a few keys decide, and attention decides the logits."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        x = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        if "sink" in name:
            weight.copy_(x + 4)
        elif weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            gain = 1.4 if any(part in name for part in ("qkv_proj", "q_proj", "k_proj", "q_b_proj", "kv_b_proj")) else 1
            weight.copy_(x * gain * weight.shape[-1] ** -0.5)


def prepare_vllm(architecture):
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("seeded")
    class Seeded(DummyModelLoader):
        def load_weights(self, model, model_config):
            seed_weights(model)

    vllm_plugin.take_custom()
    # vLLM inspects a class that it has not imported in a further process, which takes as long as all else.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def _implementations(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    parts = [getattr(layer, name, None) for layer in layers for name in ("impl", "prefill_backend")]
    return sorted({f"{type(part).__module__}.{type(part).__name__}" for part in parts if part is not None})


def _compiled():
    from fused_mqa.common import launcher

    return [own.function.__name__ for own in launcher._kernels.values() for _ in own.compiled]


def serve(llm, lengths):
    """The second pass has each prompt's first half again, now from the prefix cache, and a new second half."""
    from vllm import SamplingParams

    draw = random.Random(0)
    first = [draw.choices(range(VOCABULARY), k=length) for length in lengths]
    second = [each[: len(each) // 2] + draw.choices(range(VOCABULARY), k=len(each) // 2) for each in first]
    usual = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 0, "max_tokens": NEW_TOKENS}
    results = []
    for prompts, prompt_logprobs in ((first, 0), (second, None)):  # asking for those turns the prefix cache off
        sampling = SamplingParams(prompt_logprobs=prompt_logprobs, **usual)
        for request in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False):
            answer = request.outputs[0]
            read = zip(request.prompt_token_ids[1:], (request.prompt_logprobs or [])[1:], strict=False)
            results.append(
                {
                    "prompt": [each[token].logprob for token, each in read],
                    "tokens": list(answer.token_ids),
                    "new": [each[token].logprob for token, each in zip(answer.token_ids, answer.logprobs, strict=True)],
                    "cached": request.num_cached_tokens,
                }
            )
    return results


def run_engine(feature, backend, arguments, model):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.platforms import current_platform

    if feature.drafts:  # the model drafts for itself, so that most drafts are accepted
        drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": feature.drafts}
        arguments = arguments | {"speculative_config": drafts | {"attention_backend": backend}}
    began = time.perf_counter()
    llm = LLM(model=model, attention_config={"backend": backend}, **_USUAL | arguments)
    started, warm = time.perf_counter(), _compiled()
    results = {"implementations": llm.collective_rpc(_implementations)[0], "requests": serve(llm, feature.prompts)}
    accepted = [each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens"]
    results |= {"accepted": sum(accepted), "compiled_at_start": warm, "compiled_in_all": _compiled()}
    print(f"{backend} started in {started - began:.1f} s, and served in {time.perf_counter() - started:.1f} s")
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()
    cleanup_dist_env_and_memory()
    type(current_platform)._global_graph_pool = None  # which went with the engine's graphs
    return results


def main(name, mode, folder):
    os.environ.update(LOCAL, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    keep_store_in_memory()
    feature, model = FEATURES[name], Path(folder, "model")
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(feature.config))
    prepare_vllm("TransformersForCausalLM" if "model_impl" in feature.arguments else feature.config["architectures"][0])
    for engine, (backend, arguments) in engines_of(feature).items():
        results = run_engine(feature, backend, MODES[mode] | arguments, str(model))
        Path(folder, f"{engine}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
