<?xml version="1.0" encoding="utf-8"?>
<testsuites name="peers" tests="4" failures="0" errors="0">
  <testsuite name="peers" tests="4" failures="0" errors="0" skipped="0">
    <testcase classname="peers.prefill" name="fused speedup vs best &gt;= 1">
      <system-out>1.065; worst of 2 cases: prefill/seq_len=16K,dtype=bf16,causal=true; best: fa3</system-out>
    </testcase>
    <testcase classname="peers.decode" name="fused speedup vs best &gt;= 0.96">
      <system-out>0.9922; worst of 3 cases: decode/op=decode,batch=32,kv_len=8K,kv_heads=8,dtype=bf16,causal=true; best: flex</system-out>
    </testcase>
    <testcase classname="peers.step" name="fused speedup vs best &gt;= 0.96">
      <system-out>0.9965; worst of 3 cases: step/op=step,kv_heads=8,dtype=bf16,causal=true,page_size=16,requests=64x1:4K; best: vllm-fa3</system-out>
    </testcase>
    <testcase classname="peers.backward" name="fused speedup vs best &gt;= 0.93">
      <system-out>0.9723; worst of 2 cases: backward/op=backward,seq_len=16K,dtype=bf16,causal=true; best: fa4</system-out>
    </testcase>
  </testsuite>
</testsuites>
