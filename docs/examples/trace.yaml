# Steps drawn from a request trace. This one is synthetic: put your own in its place.
name: trace
requires: sm90
workloads:
  - op: step
    trace: synthetic-trace.csv
    steps: 8
    token_budget: 2K
    dtype: bf16
    heads: 32
    kv_heads: 8
    kernels: [fused]
    gates:
      - {kernel: fused, metric: speedup, over: time, min: 1}
