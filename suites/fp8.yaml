# yaml-language-server: $schema=suite.schema.json
#
# FP8's error against length, outliers and the rotation, beside 16 bits and FA3's FP8. Rounds are few, so read speeds
# from h100.yaml. The last workload needs tensors from a model, and is `unavailable` without them: see docs/commands.md.
name: fp8
requires: sm90
baseline: fused
budget_s: 0.1
slice_s: 0.01
kernels:
  unrotated: {use: fused-fp8, iterations: 0}
  rotated-twice: {use: fused-fp8, iterations: 2}
defaults: {dtype: fp16, heads: 32, kv_heads: 1, head_dim: 128, causal: true}
workloads:
  - name: length
    seq_len: [1K, 4K, 32K]
    inputs: [normal, outliers]
    kernels: &all [unrotated, fused-fp8, rotated-twice, fused-int8, fa3-fp8]
    gates:
      - {kernel: fused-fp8, metric: rel_error, max: 0.075, where: {inputs: normal}}
  - name: share
    seq_len: 4K
    inputs: outliers
    outlier_share: [0.0001, 0.003, 0.01]
    kernels: *all
  - name: seeds
    seq_len: 16K
    inputs: outliers
    input_seed: [0, 1, 2, 3, 4, 5]
    kernels: [fused-fp8, fused-int8, fa3-fp8]
    gates:
      - {kernel: fused-fp8, metric: rel_error, vs: fa3-fp8, min: 2.1, over: mean}
      - {kernel: fused-int8, metric: rel_error, vs: fa3-fp8, min: 2.9, over: mean}
  - name: model
    inputs: {file: smollm2.safetensors}
    seq_len: 2K
    heads: 9
    kv_heads: 3
    head_dim: 64
    kernels: *all
