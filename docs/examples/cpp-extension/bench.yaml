name: cpp-extension
baseline: sdpa
kernels:
  mine:
    call: kernel.py:attend
    build: python setup.py build_ext --inplace --force
defaults: {dtype: bf16, heads: 4, kv_heads: 2, head_dim: 64, causal: true}
workloads:
  - name: prefill
    seq_len: [128, 256]
    kernels: [mine]
    gates:
      - {kernel: mine, metric: rel_error, max: 5e-3}
