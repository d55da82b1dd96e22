<?xml version="1.0" encoding="utf-8"?>
<testsuites name="backward" tests="5" failures="0" errors="0">
  <testsuite name="backward" tests="5" failures="0" errors="0" skipped="0">
    <testcase classname="backward.backward" name="fused speedup &gt;= 0.93">
      <system-out>0.9824; worst of 4 cases: backward/op=backward,seq_len=32K,dtype=bf16,causal=true</system-out>
    </testcase>
    <testcase classname="backward.backward" name="fused speedup vs fa2 &gt;= 1.3">
      <system-out>1.576; worst of 4 cases: backward/op=backward,seq_len=16K,kv_heads=8,dtype=bf16,causal=true</system-out>
    </testcase>
    <testcase classname="backward.backward" name="fused rel_error &lt;= 0.005">
      <system-out>0.002451; worst of 4 cases: backward/op=backward,seq_len=4K,dtype=bf16,causal=true</system-out>
    </testcase>
    <testcase classname="backward.head-dim" name="fused speedup vs fa2 &gt;= 1.3">
      <system-out>1.402; worst of 2 cases: head-dim/op=backward,seq_len=8K,heads=16,kv_heads=8,head_dim=256,dtype=bf16,causal=true</system-out>
    </testcase>
    <testcase classname="backward.head-dim" name="fused rel_error &lt;= 0.005">
      <system-out>0.002467; worst of 2 cases: head-dim/op=backward,seq_len=8K,kv_heads=8,head_dim=64,dtype=bf16,causal=true</system-out>
    </testcase>
  </testsuite>
</testsuites>
