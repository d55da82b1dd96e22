# yaml-language-server: $schema=suite.schema.json
#
# Attention to chosen keys, as in DeepSeek V3.2 and V4 and in GLM-5. Over eight GPUs these models have 8 or 16 heads on
# each. FlashMLA's heads are padded to 64, and FA3 reads pages of one token. Both peers come with the extra vllm.
name: sparse
requires: sm90
baseline: flashmla-fp8
budget_s: 1.0
defaults: {op: sparse, topk: 2048}
kernels:
  fused-528: {use: fused-fp8, cache_bytes: 528}
  fused-288: {use: fused-fp8, cache_bytes: 288}
workloads:
  - name: decode
    kv_len: 4K
    heads: [8, 16]
    cases: &steps
      - {batch: [1, 8, 32, 128, 256]}
      - {batch: 128, topk: 512}
    kernels: [fused-fp8, vllm-fa3]
    gates:
      - {kernel: fused-fp8, metric: speedup, min: 1.6, over: geomean}
      - {kernel: fused-fp8, metric: speedup, vs: vllm-fa3, min: 1.5, over: geomean}
      - &accurate-fp8 {kernel: fused-fp8, metric: kernel_error, max: 5e-3}
  - name: decode-64
    kv_len: 4K
    heads: 64
    cases: *steps
    kernels: [fused-fp8, vllm-fa3]
    gates:
      - {kernel: fused-fp8, metric: speedup, min: 1.1, over: geomean}
      - {kernel: fused-fp8, metric: speedup, vs: vllm-fa3, min: 1.1, over: geomean}
      - *accurate-fp8
  - name: decode-128
    kv_len: 4K
    heads: 128
    cases: *steps
    kernels: [fused-fp8, vllm-fa3]
    gates:
      - {kernel: fused-fp8, metric: speedup, min: 1, over: geomean}
      - *accurate-fp8
  - name: prefill
    <<: &prompt {baseline: flashmla, q_len: 4K, kv_len: 32K}
    heads: [8, 16, 64, 128]
    topk: [512, 2048]
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.98, over: geomean}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  # Neighbouring tokens choose mostly the same keys.
  - name: prefill-overlap
    <<: *prompt
    heads: [8, 16]
    overlap: 0.8
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 1.9}
      - *accurate
  - name: two-caches
    head_dim: 512
    sinks: true
    topk: 128
    extra_topk: [512, 1024]
    heads: [8, 64]
    batch: [8, 128]
    kv_len: 4K
    kernels: [fused-fp8, fused-528, fused-288]
    gates:
      - {kernel: fused-fp8, metric: speedup, min: 1.05, over: geomean}
      - *accurate-fp8
