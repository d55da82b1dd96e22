# yaml-language-server: $schema=suite.schema.json
#
# The headline figures: prefill and decode from 4K to 128K, in 16 bits and FP8, against FA3.
# Each gate on speed is a ratio within one run, at least 4% under what an H100 reaches: two cards differ by that much.
name: h100
requires: sm90
baseline: fa3
budget_s: 2.5
kernels:
  # A serving engine must pass cache_seqlens. `fa3` may leave it out, since these caches are full.
  fa3-seqlens: {use: fa3, cache_seqlens: true}
defaults: {dtype: fp16, heads: 32, kv_heads: 1, head_dim: 128, causal: true}
workloads:
  - name: prefill
    seq_len: &lengths [4K, 16K, 32K, 128K]
    kv_heads: [1, 8]
    kernels: [fused, fused-fp8, fa3-fp8, cudnn]
    profile: {kv_heads: 1, kernel: [fa3, fused, fused-fp8]}
    gates:
      - {kernel: fused, metric: speedup, min: 1.03, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.98}
      - {kernel: fused, metric: rel_error, max: 1e-3}
      - {kernel: fused, metric: sram_pct, min: 80, where: {kv_heads: 1}}
      - {kernel: fused, metric: hbm_pct, max: 50, where: {kv_heads: 1}}
      - {kernel: fused-fp8, metric: speedup, min: 1.75, over: geomean, where: &long {seq_len: [16K, 32K, 128K]}}
      - {kernel: fused-fp8, metric: speedup, vs: fa3-fp8, min: 1.2, over: geomean, where: *long}
      - {kernel: fused-fp8, metric: speedup, min: 1.77, where: {seq_len: 128K}}
      - {kernel: fused-fp8, metric: rel_error, max: 0.075}
  - name: prefill-bf16
    dtype: bf16
    seq_len: *lengths
    kv_heads: [1, 8]
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, min: 1.04, over: geomean}
      - {kernel: fused, metric: speedup, min: 1}
      - {kernel: fused, metric: rel_error, max: 5e-3}
  - name: prefill-batch
    batch: 4
    seq_len: 4K
    kv_heads: [1, 8]
    kernels: [fused, fused-fp8, fa3-fp8]
    gates:
      - {kernel: fused, metric: speedup, min: 0.98}
      - {kernel: fused-fp8, metric: speedup, min: 1.47, over: geomean}
  - name: prefill-inputs
    seq_len: 16K
    inputs: [outliers, sink]
    kv_heads: [1, 8]
    kernels: [fused, fused-fp8, fused-int8, fa3-fp8]
    gates:
      - {kernel: fused, metric: speedup, min: 1.04, over: geomean}
      - {kernel: fused, metric: rel_error, max: 1e-3}
      - {kernel: fused-fp8, metric: speedup, min: 1.6}
      - {kernel: fused-fp8, metric: rel_error, vs: fa3-fp8, min: 2.1, over: mean, where: {inputs: outliers}}
      - {kernel: fused-int8, metric: rel_error, vs: fa3-fp8, min: 2.9, over: mean, where: {inputs: outliers}}
  - name: prefill-inputs-bf16
    dtype: bf16
    seq_len: 16K
    inputs: [outliers, sink]
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, min: 1.02, over: geomean}
  - name: prefill-peaked
    dtype: [fp16, bf16]
    seq_len: [4K, 16K]
    inputs: peaked
    kernels: [fused, fused-fp8]
    gates:
      - {kernel: fused, metric: speedup, min: 0.96, over: geomean, where: {seq_len: 16K}}
      - {kernel: fused, metric: speedup, min: 0.9, over: geomean, where: {seq_len: 4K}}
  - name: decode
    op: decode
    dtype: bf16
    kv_len: [4K, 32K, 128K]
    kernels: [fused, fused-fp8, fa3-seqlens, fa3-fp8, cudnn]
    profile: {kernel: [fa3, fused]}
    gates:
      - {kernel: fused, metric: speedup, vs: fa3-seqlens, min: 1.6, over: geomean}
      - {kernel: fused, metric: speedup, vs: cudnn, min: 1}
      - {kernel: fused, metric: eager_us, vs: fa3, min: 1}
      - {kernel: fused, metric: rel_error, max: 5e-3}
  - name: decode-batch
    op: decode
    dtype: bf16
    cases:
      - {batch: 16, kv_len: [4K, 32K]}
      - {batch: 64, kv_len: 8K}
      - {batch: 32, kv_len: 128K}
      - {batch: 1, kv_len: 128K, kv_heads: 8}
      - {batch: 32, kv_len: 8K, kv_heads: 8}
    kernels: [fused, fused-fp8, fa3-fp8, cudnn]
    profile: {batch: 64, kernel: [fa3, fused]}
    gates:
      - {kernel: fused, metric: speedup, min: 0.95}
      - {kernel: fused, metric: speedup, min: 0.96, over: geomean, where: &large {kv_len: [8K, 32K, 128K]}}
      - {kernel: fused, metric: speedup, vs: cudnn, min: 0.93}
      - {kernel: fused, metric: rel_error, max: 5e-3}
      - {kernel: fused-fp8, metric: speedup, min: 1.6, where: *large}
      - {kernel: fused-fp8, metric: speedup, min: 1.72, over: geomean, where: *large}
      - {kernel: fused-fp8, metric: speedup, vs: fa3-fp8, min: 0.96, over: geomean, where: *large}
      - {kernel: fused-fp8, metric: rel_error, max: 0.05}
  - name: decode-serving
    op: decode
    dtype: bf16
    cases:
      - {batch: 64, kv_len: 8K, page_size: 16}
      - {batch: 64, kv_len: 16K, ragged: true}
      - {batch: 32, kv_len: 8K, kv_heads: 8, page_size: 16, ragged: true}
      - {batch: 64, kv_len: 8K, q_len: 4}
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, min: 0.93}
      - {kernel: fused, metric: speedup, min: 0.98, over: geomean}
      - {kernel: fused, metric: rel_error, max: 5e-3}
