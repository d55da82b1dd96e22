# yaml-language-server: $schema=suite.schema.json
#
# What each common technique buys. A workload changes one thing from its baseline.
name: ablations
requires: sm90
baseline: fused
budget_s: 2.5
kernels:
  64x128: {use: fused, block_q: 64, block_k: 128}
  32x64: {use: portable, block_q: 32, block_k: 64}
  # Three stages of 128 keys do not fit in shared memory.
  prefetch-1: {use: fused, block_k: 64, prefetch: 1}
  prefetch-2: {use: fused, block_k: 64, prefetch: 2}
  prefetch-3: {use: fused, block_k: 64, prefetch: 3}
  one-warpgroup: {use: fused, num_warpgroups: 1}
  no-pingpong: {use: fused, pingpong: false}
  not-persistent: {use: fused, persistent: false}
  unpacked: {use: fused, pack_gqa: false}
  v-as-k: {use: portable, block_k: 64}
  v-halved: {use: portable, block_k: 64, block_v: 32}
  rope-fused: {call: "ablation_subjects.py:rope_fused", prepare: &tables "ablation_subjects.py:with_tables", precision: fp8}
  rope-apart: {call: "ablation_subjects.py:rope_apart", prepare: *tables, precision: fp8}
  unfused: {call: "ablation_subjects.py:unfused"}
defaults: {dtype: fp16, heads: 32, kv_heads: 1, head_dim: 128, causal: true}
workloads:
  - name: tiles
    cases: [{seq_len: 16K}, {seq_len: 256K, heads: 4}]
    kernels: [64x128, portable, 32x64] # wgmma has no 32 rows, so that tile is the portable kernel's
  - {name: prefetch, seq_len: 16K, baseline: prefetch-2, kernels: [prefetch-1, prefetch-3]}
  - {name: warpgroups, seq_len: 16K, kernels: [one-warpgroup, no-pingpong], profile: true}
  - name: persistent
    batch: 32
    cases: [{seq_len: 1K}, {op: decode, kv_len: 16K, ragged: [false, true]}]
    kernels: [not-persistent]
  - name: packing
    cases: [{seq_len: 16K}, {op: decode, batch: 16, kv_len: 32K}]
    kernels: [unpacked]
    profile: true
  - {name: v-block, seq_len: 16K, baseline: v-as-k, kernels: [v-halved]}
  - {name: rotation, seq_len: [4K, 16K], baseline: fused-fp8, kernels: [rope-fused, rope-apart]}
  - name: l2
    l2: [cold, warm]
    cases: [{seq_len: 1K}, {op: decode, kv_len: 32K}]
    kernels: [fused]
  - {name: fusion, seq_len: [2K, 4K, 8K], kernels: [unfused], profile: true}
