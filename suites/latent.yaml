# yaml-language-server: $schema=suite.schema.json
#
# DeepSeek's attention. Decode reads one latent head of 576 columns, whose first 512 are also V. Prefill has a K of 192
# and a V of 128 for every head. FlashMLA and FA3 come with the extra vllm. No gate needs the extra flashinfer.
name: latent
requires: sm90
baseline: flashmla
timeout_s: 600
budget_s: 1.5
defaults: {dtype: bf16, causal: true}
workloads:
  - name: decode
    <<: &latent {op: decode, latent: true, kv_heads: 1, head_dim: 576, head_dim_v: 512, page_size: 64}
    cases:
      - {batch: 128, heads: [64, 128], kv_len: 4K}
      - {batch: 128, q_len: 2, heads: 128, kv_len: [4K, 16K]}
      - {batch: 132, q_len: 4, heads: 128, kv_len: 8K}
      - {batch: [1, 16, 128], heads: [16, 128], kv_len: 16K, ragged: true}
    kernels: [fused, vllm-fa3, flashinfer]
    gates:
      - {kernel: fused, metric: speedup, min: 1.15, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.97}
      - {kernel: fused, metric: speedup, vs: vllm-fa3, min: 0.94}
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  # Our q stays in 16 bits. FlashMLA reads the same values from a 16-bit cache. FlashInfer reads e4m3 with one scale for
  # the whole cache, so it takes only the single sequence.
  - name: decode-e4m3
    <<: *latent
    kv_dtype: e4m3
    cases:
      - {batch: 64, heads: [8, 16], kv_len: 4K}
      - {batch: 24, q_len: 2, heads: [8, 16], kv_len: 8K}
      - {batch: 48, q_len: 2, heads: 64, kv_len: 12K}
      - {batch: 96, heads: 128, kv_len: 6K}
      - {heads: 16, kv_len: 128K}
    kernels: [fused, flashinfer]
    gates:
      - {kernel: fused, metric: speedup, min: 1.55, where: {heads: [8, 16]}, over: geomean}
      - *accurate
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
