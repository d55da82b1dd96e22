<?xml version="1.0" encoding="utf-8"?>
<testsuites name="model-SmolLM2-135M" tests="2" failures="0" errors="0">
  <testsuite name="model-SmolLM2-135M" tests="2" failures="0" errors="0" skipped="0">
    <testcase classname="model-SmolLM2-135M.perplexity" name="fused perplexity_rise_pct &lt;= 0.1">
      <system-out>0.008863; worst of 1 case: perplexity/op=model,seq_len=2K,heads=9,kv_heads=3,head_dim=64,dtype=bf16,causal=true,inputs=file:python.txt,model=SmolLM2-135M</system-out>
    </testcase>
    <testcase classname="model-SmolLM2-135M.perplexity" name="fused-fp8 perplexity_rise_pct &lt;= 1">
      <system-out>0.6727; worst of 1 case: perplexity/op=model,seq_len=2K,heads=9,kv_heads=3,head_dim=64,dtype=bf16,causal=true,inputs=file:python.txt,model=SmolLM2-135M</system-out>
    </testcase>
  </testsuite>
</testsuites>
