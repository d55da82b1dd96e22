name: paged-decode
kernels:
  mine:
    plan: paged.py:plan
    prepare: paged.py:pack
    call: paged.py:run
defaults: {op: decode, dtype: fp16, heads: 8, kv_heads: 1, head_dim: 64, page_size: 16}
workloads:
  - batch: 2
    kv_len: 100
    ragged: true
    kernels: [mine]
    gates:
      - {kernel: mine, metric: rel_error, max: 1e-3}
