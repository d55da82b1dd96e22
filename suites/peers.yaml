# yaml-language-server: $schema=suite.schema.json
#
# Every peer beside our kernels. It needs the extras fa3, fa4 and flashinfer, and vLLM's files: see docs/peers.md.
# All cases have one type, width and mask, since three of the peers compile for each. FlashInfer tries XQA wherever
# every request has a single token or a draft.
name: peers
requires: sm90
baseline: fa3
timeout_s: 600
budget_s: 1
defaults: {dtype: bf16, heads: 32, kv_heads: 8, head_dim: 128, causal: true}
workloads:
  - name: prefill
    cases: &dense
      - {seq_len: 16K, kv_heads: 1}
      - {batch: 4, seq_len: 4K}
    kernels: [fused, vllm-fa3, fa4, flashinfer, flex, cudnn]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 1}
  - name: decode
    op: decode
    cases:
      - {kv_len: [4K, 128K], kv_heads: 1}
      - {batch: 32, kv_len: 8K}
    kernels: [fused, vllm-fa3, fa4, flashinfer, flex, cudnn]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.95}
  - name: drafts
    op: decode
    cases: [{batch: 32, q_len: 4, kv_len: 8K, page_size: 16}]
    kernels: [fused, vllm-fa3, flashinfer]
    gates:
      - &accurate {kernel: fused, metric: rel_error, max: 5e-3}
  # Both -fp8 peers round q to e4m3. `fused` and `flashinfer` keep it in 16 bits.
  - name: fp8-cache
    op: decode
    baseline: vllm-fa3-fp8
    kv_dtype: e4m3
    kv_layout: interleaved
    page_size: 16
    cases:
      - {kv_len: 128K, kv_heads: 1}
      - {batch: 32, kv_len: 8K}
    kernels: [fused, flashinfer, flashinfer-fp8]
    gates: [*accurate]
  - name: step
    op: step
    requests:
      - [{q_len: 2K, kv_len: 16K}]
      - [{kv_len: 4K, count: 64}]
      - [{q_len: 512, kv_len: 8K}, {kv_len: 16K, count: 32}]
    kernels: [fused, vllm-fa3, fa4, flashinfer]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.95}
  - name: backward
    op: backward
    baseline: cudnn
    cases: *dense
    kernels: [fused, fa4, flex]
    gates:
      - {kernel: fused, metric: speedup, vs: best, min: 0.93}
