name: planted-faults
requires: cuda
baseline: mine fault=none
kernels:
  mine:
    call: decode.py:attend
    args: {fault: [none, spills, bank-conflicts, uncoalesced, few-programs, rereads, many-launches]}
workloads:
  - name: decode
    op: decode
    batch: 64
    kv_len: 2K
    heads: 32
    kv_heads: 8
    head_dim: 128
    dtype: fp16
    kernels: [mine]
