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
    heads: [8, 16, 64, 128]
    cases:
      - {batch: [1, 8, 32, 128, 256]}
      - {batch: 128, topk: 512}
    kernels: [fused-fp8, vllm-fa3]
    gates:
      - {kernel: fused-fp8, metric: kernel_error, max: 5e-3}
  - name: prefill
    baseline: flashmla
    q_len: 4K
    kv_len: 32K
    cases:
      - {heads: [8, 16, 64, 128], topk: [512, 2048]}
      - {heads: [8, 16], overlap: 0.8}
    kernels: [fused, fused-fp8, vllm-fa3]
    gates:
      - {kernel: fused, metric: rel_error, max: 5e-3}
  - name: two-caches
    head_dim: 512
    sinks: true
    topk: 128
    extra_topk: [512, 1024]
    heads: [8, 64]
    batch: [8, 128]
    kv_len: 4K
    kernels: [fused-fp8, fused-528, fused-288]
