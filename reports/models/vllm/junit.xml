<?xml version="1.0" encoding="utf-8"?>
<testsuites name="vllm-llama3-8b" tests="6" failures="0" errors="0">
  <testsuite name="vllm-llama3-8b" tests="6" failures="0" errors="0" skipped="0">
    <testcase classname="vllm-llama3-8b.prompt" name="fused speedup &gt;= 0.99">
      <system-out>1.028; worst of 2 cases: prompt/op=serve,seq_len=4K,kv_heads=8,dtype=bf16,causal=true,model=llama3-8b,new_tokens=1</system-out>
    </testcase>
    <testcase classname="vllm-llama3-8b.prompt" name="fused-fp8 speedup &gt;= 0.99">
      <system-out>1.048†; worst of 2 cases: prompt/op=serve,seq_len=4K,kv_heads=8,dtype=bf16,causal=true,model=llama3-8b,new_tokens=1</system-out>
    </testcase>
    <testcase classname="vllm-llama3-8b.load" name="fused speedup &gt;= 0.99">
      <system-out>1.025; worst of 2 cases: load/op=serve,batch=16,seq_len=8K,kv_heads=8,dtype=bf16,causal=true,model=llama3-8b,new_tokens=128</system-out>
    </testcase>
    <testcase classname="vllm-llama3-8b.load" name="fused-fp8 speedup &gt;= 0.99">
      <system-out>1.028†; worst of 2 cases: load/op=serve,seq_len=1K,kv_heads=8,dtype=bf16,causal=true,model=llama3-8b,new_tokens=128</system-out>
    </testcase>
    <testcase classname="vllm-llama3-8b.trace" name="fused speedup &gt;= 0.99">
      <system-out>1.062; worst of 1 case: trace/op=serve,batch=16,seq_len=87169,kv_heads=8,dtype=bf16,causal=true,inputs=file:mooncake_conversation.jsonl,model=llama3-8b</system-out>
    </testcase>
    <testcase classname="vllm-llama3-8b.trace" name="fused-fp8 speedup &gt;= 0.99">
      <system-out>1.149†; worst of 1 case: trace/op=serve,batch=16,seq_len=87169,kv_heads=8,dtype=bf16,causal=true,inputs=file:mooncake_conversation.jsonl,model=llama3-8b</system-out>
    </testcase>
  </testsuite>
</testsuites>
