<?xml version="1.0" encoding="utf-8"?>
<testsuites name="serving" tests="14" failures="0" errors="0">
  <testsuite name="serving" tests="14" failures="0" errors="0" skipped="0">
    <testcase classname="serving.chunks" name="fused geomean speedup vs best &gt;= 1.12">
      <system-out>1.159; geomean of 10 cases; best: vllm-fa3 on 5, fa3 on 5</system-out>
    </testcase>
    <testcase classname="serving.chunks" name="fused speedup vs best &gt;= 1">
      <system-out>1.108; worst of 10 cases: chunks/op=step,batch=4,q_len=512,kv_len=4K,kv_heads=8,dtype=bf16,causal=true,page_size=16; best: vllm-fa3</system-out>
    </testcase>
    <testcase classname="serving.chunks" name="fused rel_error &lt;= 0.005">
      <system-out>0.002371; worst of 10 cases: chunks/op=step,q_len=2K,kv_len=8K,heads=64,kv_heads=8,head_dim=64,dtype=bf16,causal=true,page_size=16,sinks=true</system-out>
    </testcase>
    <testcase classname="serving.chunks-fp8" name="fused-fp8 speedup &gt;= 1.55">
      <system-out>1.778†; worst of 2 cases: chunks-fp8/op=step,q_len=2K,kv_len=16K,kv_heads=8,dtype=bf16,causal=true,page_size=16</system-out>
    </testcase>
    <testcase classname="serving.chunks-fp8" name="fused-fp8 speedup vs vllm-fa3 &gt;= 1.55">
      <system-out>1.737†; worst of 2 cases: chunks-fp8/op=step,q_len=2K,kv_len=16K,kv_heads=8,dtype=bf16,causal=true,page_size=16</system-out>
    </testcase>
    <testcase classname="serving.chunks-fp8" name="fused-fp8 rel_error &lt;= 0.075">
      <system-out>0.07362; worst of 2 cases: chunks-fp8/op=step,q_len=2K,kv_len=16K,kv_heads=8,dtype=bf16,causal=true,page_size=16</system-out>
    </testcase>
    <testcase classname="serving.drafts" name="fused speedup vs best &gt;= 0.97">
      <system-out>1.003; worst of 6 cases: drafts/op=step,batch=32,q_len=2,kv_len=8K,kv_heads=8,dtype=bf16,causal=true,page_size=16; best: vllm-fa3</system-out>
    </testcase>
    <testcase classname="serving.drafts" name="fused rel_error &lt;= 0.005">
      <system-out>0.002346; worst of 6 cases: drafts/op=step,batch=16,q_len=24,kv_len=8K,kv_heads=8,dtype=bf16,causal=true,page_size=64</system-out>
    </testcase>
    <testcase classname="serving.tokens" name="fused speedup vs best &gt;= 0.97">
      <system-out>0.9771; worst of 10 cases: tokens/op=step,batch=64,kv_len=4K,heads=64,kv_heads=4,dtype=bf16,causal=true,page_size=64; best: vllm-fa3</system-out>
    </testcase>
    <testcase classname="serving.tokens" name="fused rel_error &lt;= 0.005">
      <system-out>0.002346; worst of 10 cases: tokens/op=step,batch=64,kv_len=4K,heads=71,head_dim=64,dtype=bf16,causal=true,page_size=16</system-out>
    </testcase>
    <testcase classname="serving.mixed" name="fused geomean speedup vs best &gt;= 1.06">
      <system-out>1.133; geomean of 5 cases; best: vllm-fa3 on 3, fa3 on 2</system-out>
    </testcase>
    <testcase classname="serving.mixed" name="fused speedup vs best &gt;= 1">
      <system-out>1.082; worst of 5 cases: mixed/op=step,kv_heads=8,dtype=bf16,causal=true,page_size=16,kv_layout=interleaved,requests=512:8K+32x1:16K; best: vllm-fa3</system-out>
    </testcase>
    <testcase classname="serving.mixed" name="fused rel_error &lt;= 0.005">
      <system-out>0.002354; worst of 5 cases: mixed/op=step,kv_heads=8,dtype=bf16,causal=true,page_size=16,kv_layout=interleaved,requests=512:8K+32x1:16K</system-out>
    </testcase>
    <testcase classname="serving.short" name="fused rel_error &lt;= 0.005">
      <system-out>0.001969; worst of 1 case: short/op=step,kv_heads=8,dtype=bf16,causal=true,page_size=16,kv_layout=interleaved,requests=256:256+8x1:256</system-out>
    </testcase>
  </testsuite>
</testsuites>
