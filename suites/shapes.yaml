# yaml-language-server: $schema=suite.schema.json
#
# 16-bit prefill on the other shapes that models use, against FA3.
name: shapes
requires: sm90
baseline: fa3
budget_s: 2.5
defaults: {dtype: fp16, heads: 32, kv_heads: 8, head_dim: 128, causal: true}
workloads:
  - name: head-dim
    seq_len: [512, 2K, 16K]
    cases: [{head_dim: 64}, {head_dim: 256, heads: 16}]
    kernels: [fused]
    gates: &no_slower
      - {kernel: fused, metric: speedup, min: 1.03, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.97}
      - {kernel: fused, metric: rel_error, max: 1e-3}
  - name: equal-heads
    kv_heads: 32
    cases: [{seq_len: [512, 2K, 16K]}, {seq_len: 4K, causal: false}]
    kernels: [fused]
    gates: *no_slower
  - name: short
    cases: [{seq_len: [512, 1K, 2K]}, {seq_len: 512, batch: 16}, {q_len: 512, kv_len: 16K}, {seq_len: 2K, heads: 28, kv_heads: 4}]
    kernels: [fused]
    gates: *no_slower
  - name: packed
    ragged: true
    cases: [{batch: 32, seq_len: 512}, {batch: 8, seq_len: 8K}]
    kernels: [fused]
    gates: *no_slower
  - name: window
    seq_len: 16K
    window: [512, 4K]
    kernels: [fused]
    gates: *no_slower
