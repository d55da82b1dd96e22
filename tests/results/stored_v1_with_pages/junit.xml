<?xml version="1.0" encoding="utf-8"?>
<testsuites name="shapes" tests="15" failures="0" errors="0">
  <testsuite name="shapes" tests="15" failures="0" errors="0" skipped="0">
    <testcase classname="shapes.head-dim" name="fused geomean speedup &gt;= 1.03">
      <system-out>1.160; geomean of 6 cases</system-out>
    </testcase>
    <testcase classname="shapes.head-dim" name="fused speedup &gt;= 0.98">
      <system-out>1.035; worst of 6 cases: head-dim/seq_len=16K,heads=16,kv_heads=8,head_dim=256,causal=true</system-out>
    </testcase>
    <testcase classname="shapes.head-dim" name="fused rel_error &lt;= 0.001">
      <system-out>0.0002708; worst of 6 cases: head-dim/seq_len=16K,heads=16,kv_heads=8,head_dim=256,causal=true</system-out>
    </testcase>
    <testcase classname="shapes.equal-heads" name="fused geomean speedup &gt;= 1.03">
      <system-out>1.094; geomean of 4 cases</system-out>
    </testcase>
    <testcase classname="shapes.equal-heads" name="fused speedup &gt;= 0.98">
      <system-out>1.048; worst of 4 cases: equal-heads/seq_len=4K,kv_heads=32</system-out>
    </testcase>
    <testcase classname="shapes.equal-heads" name="fused rel_error &lt;= 0.001">
      <system-out>0.0002926; worst of 4 cases: equal-heads/seq_len=4K,kv_heads=32</system-out>
    </testcase>
    <testcase classname="shapes.short" name="fused geomean speedup &gt;= 1.03">
      <system-out>1.076; geomean of 6 cases</system-out>
    </testcase>
    <testcase classname="shapes.short" name="fused speedup &gt;= 0.98">
      <system-out>1.015; worst of 6 cases: short/seq_len=1K,kv_heads=8,causal=true</system-out>
    </testcase>
    <testcase classname="shapes.short" name="fused rel_error &lt;= 0.001">
      <system-out>0.0002972; worst of 6 cases: short/q_len=512,kv_len=16K,kv_heads=8,causal=true</system-out>
    </testcase>
    <testcase classname="shapes.packed" name="fused geomean speedup &gt;= 1.03">
      <system-out>1.214; geomean of 2 cases</system-out>
    </testcase>
    <testcase classname="shapes.packed" name="fused speedup &gt;= 0.98">
      <system-out>1.113; worst of 2 cases: packed/batch=8,seq_len=8K,kv_heads=8,causal=true,ragged=true</system-out>
    </testcase>
    <testcase classname="shapes.packed" name="fused rel_error &lt;= 0.001">
      <system-out>0.0002615; worst of 2 cases: packed/batch=8,seq_len=8K,kv_heads=8,causal=true,ragged=true</system-out>
    </testcase>
    <testcase classname="shapes.window" name="fused geomean speedup &gt;= 1.03">
      <system-out>1.087; geomean of 2 cases</system-out>
    </testcase>
    <testcase classname="shapes.window" name="fused speedup &gt;= 0.98">
      <system-out>1.076; worst of 2 cases: window/seq_len=16K,kv_heads=8,causal=true,window=512</system-out>
    </testcase>
    <testcase classname="shapes.window" name="fused rel_error &lt;= 0.001">
      <system-out>0.0002820; worst of 2 cases: window/seq_len=16K,kv_heads=8,causal=true,window=512</system-out>
    </testcase>
  </testsuite>
</testsuites>
