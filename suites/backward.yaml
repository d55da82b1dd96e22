# yaml-language-server: $schema=suite.schema.json
#
# The backward pass alone, against cuDNN and FA2. The prebuilt FA3 has none, and is `unsupported`.
name: backward
requires: sm90
baseline: cudnn
budget_s: 2.5
kernels:
  deterministic: {use: fused, deterministic: true}
defaults: {op: backward, dtype: bf16, heads: 32, kv_heads: 1, head_dim: 128, causal: true}
workloads:
  - name: backward
    cases: [{seq_len: [4K, 16K, 32K]}, {seq_len: 16K, kv_heads: 8}]
    kernels: [fused, deterministic, fa2, fa3]
    gates:
      - {kernel: fused, metric: speedup, min: 0.93}
      - &beats_fa2 {kernel: fused, metric: speedup, vs: fa2, min: 1.3}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  - name: head-dim
    seq_len: 8K
    kv_heads: 8
    cases: [{head_dim: 64}, {head_dim: 256, heads: 16}]
    baseline: fa2
    kernels: [fused]
    gates: [*beats_fa2, *accurate]
