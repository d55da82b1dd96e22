# yaml-language-server: $schema=suite.schema.json
#
# The backward pass alone, against FA4 and FA2. It needs the extra fa4; the prebuilt FA3 has no backward pass.
name: backward
requires: sm90
baseline: fa4
timeout_s: 600
budget_s: 1.5
kernels:
  deterministic: {use: fused, deterministic: true}
  fa4-deterministic: {use: fa4, deterministic: true}
defaults: {op: backward, dtype: bf16, heads: 32, head_dim: 128, causal: true}
workloads:
  - name: backward
    seq_len: [4K, 16K, 32K]
    kv_heads: [1, 8]
    kernels: [fused, deterministic, fa4-deterministic]
    gates:
      - {kernel: fused, metric: speedup, min: 0.945, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.92}
      - {kernel: deterministic, metric: speedup, vs: fa4-deterministic, min: 1, over: geomean}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
      - {kernel: deterministic, metric: rel_error, max: 5e-3}
  - name: head-dim
    seq_len: 8K
    kv_heads: 8
    cases: [{head_dim: 64}, {head_dim: 256, heads: 16}]
    baseline: fa2
    kernels: [fused, fa4]
    gates:
      - {kernel: fused, metric: speedup, min: 1.3}
      - {kernel: fused, metric: speedup, min: 1.73, where: {head_dim: 64}}
      - *accurate
