# yaml-language-server: $schema=suite.schema.json
#
# A short check for every pull request. Its gates are floors, set below the usual figures so that noise does not
# trip them; `fabench ab suites/ci.yaml main` catches far smaller regressions.
name: ci
requires: sm90
baseline: fa3
pacing: alternating
timeout_s: 120
budget_s: 2.5
defaults: {dtype: fp16, heads: 32, kv_heads: 1, head_dim: 128, causal: true}
workloads:
  - name: prefill
    op: prefill
    cases:
      - {batch: 4, seq_len: 4K}
      - {seq_len: 16K, inputs: [normal, outliers]}
      - {seq_len: 64K}
    kernels: [fused, fused-fp8]
    gates:
      - {kernel: fused, metric: speedup, min: 0.98}
      - {kernel: fused, metric: rel_error, max: 1e-3}
      - {kernel: fused-fp8, metric: speedup, min: 1.6, over: geomean}
      - {kernel: fused-fp8, metric: rel_error, max: 0.08}
  - name: decode
    op: decode
    cases:
      - {batch: 1, kv_len: 32K}
      - {batch: 64, kv_len: 8K}
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, min: 0.93}
      - {kernel: fused, metric: rel_error, max: 1e-3}
