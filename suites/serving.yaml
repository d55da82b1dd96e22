# yaml-language-server: $schema=suite.schema.json
#
# What an engine runs: chunks of prompts, drafts, single tokens and their mixes, over a paged cache.
# `best` is the faster of the two FA3 builds on each case, so this suite needs the extras fa3 and vllm.
name: serving
requires: sm90
baseline: fa3
budget_s: 1
defaults: {op: step, dtype: bf16, heads: 32, kv_heads: 8, head_dim: 128, page_size: 16}
workloads:
  - name: chunks
    cases:
      - {q_len: 2K, kv_len: 16K, page_size: [16, 64]}
      - {batch: 4, q_len: 512, kv_len: 4K}
      - {q_len: 256, kv_len: 8K}
      - {q_len: 16K, kv_len: 16K, kv_heads: 1}
      - {batch: 4, q_len: 4K, kv_len: 4K, kv_heads: 1}
      - {q_len: 2K, kv_len: 16K, page_size: 64, heads: 40, attention_chunk: 8K}  # Llama 4
      - {q_len: 2K, kv_len: 8K, page_size: 64, heads: 24, kv_heads: 4, head_dim: 256}  # Qwen3.5
      - {q_len: 2K, kv_len: 8K, heads: 64, head_dim: 64, sinks: true}  # gpt-oss
      - {q_len: 4K, kv_len: 8K, heads: 16, head_dim: 256, window: 1023}  # Gemma 4
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 1.11, over: geomean}
      - &no-loss {kernel: fused, metric: speedup, vs: best, min: 1}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  - name: chunks-fp8
    cases:
      - {q_len: 2K, kv_len: 16K}
      - {q_len: 4K, kv_len: 32K, page_size: 64}
    kernels: [fused-fp8, vllm-fa3]
    gates:  # over both builds in 16 bits, which is what the same cache gives them
      - {kernel: fused-fp8, metric: speedup, min: 1.65}
      - {kernel: fused-fp8, metric: speedup, vs: vllm-fa3, min: 1.65}
      - {kernel: fused-fp8, metric: rel_error, max: 0.08}
  - name: drafts
    cases:
      - {batch: 16, q_len: 64, kv_len: 8K}
      - {batch: 32, q_len: 8, kv_len: 8K, kv_heads: [8, 1]}
      - {batch: 32, q_len: 2, kv_len: 8K}
      - {batch: 16, q_len: 24, kv_len: 8K, page_size: 64}
      - {batch: 32, q_len: 4, kv_len: 4K, page_size: 64, heads: 96}  # Qwen3
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.96}
      - *accurate
  - name: tokens
    batch: 64
    kv_len: 4K
    cases:
      - {page_size: [16, 64]}
      - {batch: 256, kv_len: 512}
      - {batch: 1, kv_len: 32K}
      - {page_size: 64, heads: 64, kv_heads: 4}  # Qwen3
      - {page_size: 64, heads: 128}  # Llama 3
      - {batch: 32, heads: 16, kv_heads: 4, head_dim: 256}
      - {heads: 64, head_dim: 64, sinks: true, window: [none, 127]}  # gpt-oss
      - {heads: 71, kv_heads: 1, head_dim: 64}  # Falcon-7B
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.93}
      - *accurate
  - name: mixed
    kv_layout: interleaved
    requests:
      - [{q_len: 2K, kv_len: 16K}, {kv_len: 4K, count: 64}]
      - [{q_len: 2K, kv_len: 2K}, {kv_len: 2K, count: 128}]
      - [{q_len: 512, kv_len: 8K}, {kv_len: 16K, count: 32}]
      - [{q_len: 1K, kv_len: 1K, count: 4}, {kv_len: 1K, count: 256}]
      - [{q_len: 8K, kv_len: 64K}, {kv_len: 32K, count: 8}]
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 1.08, over: geomean}
      - *no-loss
      - *accurate
  # So short that a Python loop shows what a call costs on the host.
  - name: short
    kv_layout: interleaved
    requests: [{q_len: 256, kv_len: 256}, {kv_len: 256, count: 8}]
    kernels: [fused, vllm-fa3]
    gates: [*accurate]
