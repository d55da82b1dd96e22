# yaml-language-server: $schema=suite.schema.json
#
# Speed against error under 16 bits: caches of integer codes in decode, and int8 scores in prefill. Every cache takes
# 256 MB or more in 16 bits. The last workload needs tensors from a model, and is `unavailable` without them: see
# docs/commands.md.
name: lowbit
requires: sm90
baseline: fa3
budget_s: 2
defaults: {dtype: bf16, heads: 32, head_dim: 128}
workloads:
  - name: decode
    op: decode
    cases:
      - {batch: 64, kv_len: 8K, kv_heads: 1}
      - {batch: 16, kv_len: 128K, kv_heads: 1}
      - {batch: 1, kv_len: 128K, kv_heads: 8}
      - {batch: 32, kv_len: 8K, kv_heads: 8}
    kernels: [fused, fused-fp8, fa3-fp8, fused-kv8, fused-k8v4, fused-kv4]
    gates:
      - {kernel: fused-kv8, metric: speedup, min: 1.77, over: geomean}
      - {kernel: fused-kv8, metric: speedup, vs: fa3-fp8, min: 0.97, over: geomean}
      - {kernel: fused-k8v4, metric: speedup, min: 2.18, over: geomean}
      - {kernel: fused-kv4, metric: speedup, min: 2.97, over: geomean}
      - &kv8-error {kernel: fused-kv8, metric: rel_error, max: 0.012}
      - &k8v4-error {kernel: fused-k8v4, metric: rel_error, max: 0.115}
      - &kv4-error {kernel: fused-kv4, metric: rel_error, max: 0.165}
      - &kv8-kernel {kernel: fused-kv8, metric: kernel_error, max: 5e-3}
      - &k8v4-kernel {kernel: fused-k8v4, metric: kernel_error, max: 5e-3}
      - &kv4-kernel {kernel: fused-kv4, metric: kernel_error, max: 5e-3}
  - name: decode-paged
    op: decode
    page_size: 16
    cases:
      - {batch: 64, kv_len: 8K, kv_heads: 1}
      - {batch: 16, kv_len: 128K, kv_heads: 1}
      - {batch: 1, kv_len: 128K, kv_heads: 8}
      - {batch: 32, kv_len: 8K, kv_heads: 8}
    kernels: &caches [fused, fused-fp8, fused-kv8, fused-k8v4, fused-kv4]
    gates:
      - {kernel: fused-kv8, metric: speedup, min: 1.72, over: geomean}
      - {kernel: fused-k8v4, metric: speedup, min: 2.12, over: geomean}
      - {kernel: fused-kv4, metric: speedup, min: 2.8, over: geomean}
      - *kv8-error
      - *k8v4-error
      - *kv4-error
  - name: drafts
    op: decode
    causal: true
    q_len: 4
    cases:
      - {batch: 64, kv_len: 8K, kv_heads: 1}
      - {batch: 32, kv_len: 8K, kv_heads: 8}
    kernels: *caches
    gates: [*kv8-kernel, *k8v4-kernel, *kv4-kernel]
  - name: prefill
    causal: true
    kv_heads: 1
    seq_len: [16K, 32K, 64K]
    kernels: [fused, fused-qk8, fused-int8, fused-fp8, fa3-fp8]
    gates:
      - {kernel: fused-qk8, metric: speedup, min: 1.17, over: geomean}
      - {kernel: fused-qk8, metric: rel_error, max: 0.015}
  - name: model
    op: decode
    inputs: {file: smollm2.safetensors}
    batch: 256
    kv_len: 2K
    ragged: true
    heads: 9
    kv_heads: 3
    head_dim: 64
    kernels: *caches
