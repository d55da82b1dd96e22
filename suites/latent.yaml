# yaml-language-server: $schema=suite.schema.json
#
# DeepSeek's attention. Decode reads one latent head of 576 columns, whose first 512 are also V. Prefill has a K of 192
# and a V of 128 for every head. Both peers come with the extra vllm.
name: latent
requires: sm90
baseline: flashmla
budget_s: 1.5
defaults: {dtype: bf16, causal: true}
workloads:
  - name: decode
    op: decode
    latent: true
    kv_heads: 1
    head_dim: 576
    head_dim_v: 512
    page_size: 64
    cases:
      - {batch: 128, heads: [64, 128], kv_len: 4K}
      - {batch: 128, q_len: 2, heads: 128, kv_len: [4K, 16K]}
      - {batch: 132, q_len: 4, heads: 128, kv_len: 8K}
      - {batch: [1, 16, 128], heads: [16, 128], kv_len: 16K, ragged: true}
    kernels: [fused, vllm-fa3]
    gates:
      - {kernel: fused, metric: speedup, min: 1.15, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.97}
      - {kernel: fused, metric: speedup, vs: best, min: 0.94}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  - name: prefill
    baseline: vllm-fa3
    heads: 16
    kv_heads: 16
    head_dim: 192
    head_dim_v: 128
    seq_len: [4K, 8K, 16K, 32K]
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, min: 1, over: geomean}
      - *accurate
