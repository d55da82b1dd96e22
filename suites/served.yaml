# yaml-language-server: $schema=suite.schema.json
#
# One GPU's share of models that are widely served, in seven kinds of step, beside vLLM's build of FA3. The lengths were
# drawn log-normally, and the page table is as wide as an engine's. It needs the extra vllm.
name: served
requires: sm90
baseline: vllm-fa3
pacing: alternating
budget_s: 0.5
defaults:
  op: step
  dtype: bf16
  page_size: 16
  kv_layout: interleaved
  max_len: 32K
  requests:
    # Four single tokens
    - [{kv_len: 1729}, {kv_len: 1381}, {kv_len: 749}, {kv_len: 2176}]
    # 96 single tokens
    - [{kv_len: 1269}, {kv_len: 1307}, {kv_len: 1194}, {kv_len: 2503}, {kv_len: 1777}, {kv_len: 2091}, {kv_len: 941},
       {kv_len: 861}, {kv_len: 638}, {kv_len: 961}, {kv_len: 260}, {kv_len: 2601}, {kv_len: 1180}, {kv_len: 1147},
       {kv_len: 1739}, {kv_len: 899}, {kv_len: 1251}, {kv_len: 1658}, {kv_len: 476}, {kv_len: 2763}, {kv_len: 1182},
       {kv_len: 1522}, {kv_len: 631}, {kv_len: 787}, {kv_len: 2708}, {kv_len: 825}, {kv_len: 881}, {kv_len: 1415},
       {kv_len: 2356}, {kv_len: 300}, {kv_len: 2414}, {kv_len: 1266}, {kv_len: 1773}, {kv_len: 636}, {kv_len: 1294},
       {kv_len: 2601}, {kv_len: 1040}, {kv_len: 783}, {kv_len: 868}, {kv_len: 826}, {kv_len: 1679}, {kv_len: 1218},
       {kv_len: 841}, {kv_len: 1673}, {kv_len: 611}, {kv_len: 508}, {kv_len: 4095}, {kv_len: 780}, {kv_len: 2621},
       {kv_len: 1046}, {kv_len: 974}, {kv_len: 1453}, {kv_len: 693}, {kv_len: 698}, {kv_len: 980}, {kv_len: 891},
       {kv_len: 1612}, {kv_len: 3114}, {kv_len: 584}, {kv_len: 686}, {kv_len: 1645}, {kv_len: 1443}, {kv_len: 1999},
       {kv_len: 736}, {kv_len: 1510}, {kv_len: 1066}, {kv_len: 458}, {kv_len: 1395}, {kv_len: 473}, {kv_len: 1465},
       {kv_len: 860}, {kv_len: 987}, {kv_len: 3462}, {kv_len: 2489}, {kv_len: 1379}, {kv_len: 1357}, {kv_len: 725},
       {kv_len: 2141}, {kv_len: 1532}, {kv_len: 691}, {kv_len: 449}, {kv_len: 1096}, {kv_len: 997}, {kv_len: 1744},
       {kv_len: 632}, {kv_len: 683}, {kv_len: 1374}, {kv_len: 1149}, {kv_len: 1825}, {kv_len: 2001}, {kv_len: 676},
       {kv_len: 308}, {kv_len: 1131}, {kv_len: 741}, {kv_len: 1249}, {kv_len: 256}]
    # 32 drafts of 4
    - [{q_len: 4, kv_len: 2595}, {q_len: 4, kv_len: 2882}, {q_len: 4, kv_len: 2032}, {q_len: 4, kv_len: 3615},
       {q_len: 4, kv_len: 2902}, {q_len: 4, kv_len: 3105}, {q_len: 4, kv_len: 5506}, {q_len: 4, kv_len: 5498},
       {q_len: 4, kv_len: 5225}, {q_len: 4, kv_len: 3355}, {q_len: 4, kv_len: 2962}, {q_len: 4, kv_len: 3717},
       {q_len: 4, kv_len: 3249}, {q_len: 4, kv_len: 1853}, {q_len: 4, kv_len: 3386}, {q_len: 4, kv_len: 4487},
       {q_len: 4, kv_len: 2205}, {q_len: 4, kv_len: 1528}, {q_len: 4, kv_len: 3742}, {q_len: 4, kv_len: 1834},
       {q_len: 4, kv_len: 1236}, {q_len: 4, kv_len: 2406}, {q_len: 4, kv_len: 1254}, {q_len: 4, kv_len: 3279},
       {q_len: 4, kv_len: 2086}, {q_len: 4, kv_len: 2865}, {q_len: 4, kv_len: 5060}, {q_len: 4, kv_len: 5000},
       {q_len: 4, kv_len: 2608}, {q_len: 4, kv_len: 820}, {q_len: 4, kv_len: 2129}, {q_len: 4, kv_len: 1470}]
    # A short prompt beside 24 single tokens
    - [{q_len: 300, kv_len: 300}, {kv_len: 2957}, {kv_len: 4214}, {kv_len: 2659}, {kv_len: 2583}, {kv_len: 2465},
       {kv_len: 2639}, {kv_len: 1502}, {kv_len: 2958}, {kv_len: 1554}, {kv_len: 986}, {kv_len: 1880}, {kv_len: 4304},
       {kv_len: 1656}, {kv_len: 711}, {kv_len: 3553}, {kv_len: 2083}, {kv_len: 2455}, {kv_len: 1427}, {kv_len: 2371},
       {kv_len: 4339}, {kv_len: 1296}, {kv_len: 2649}, {kv_len: 2214}, {kv_len: 1154}]
    # Two short chunks over cached prefixes, beside 32 single tokens
    - [{q_len: 70, kv_len: 6144}, {q_len: 190, kv_len: 11264}, {kv_len: 2019}, {kv_len: 2512}, {kv_len: 1167},
       {kv_len: 3421}, {kv_len: 1011}, {kv_len: 3401}, {kv_len: 2555}, {kv_len: 2105}, {kv_len: 1206}, {kv_len: 1207},
       {kv_len: 561}, {kv_len: 1809}, {kv_len: 1712}, {kv_len: 2469}, {kv_len: 3167}, {kv_len: 2039}, {kv_len: 1532},
       {kv_len: 3107}, {kv_len: 1825}, {kv_len: 1808}, {kv_len: 980}, {kv_len: 3220}, {kv_len: 1281}, {kv_len: 5159},
       {kv_len: 1157}, {kv_len: 1417}, {kv_len: 1923}, {kv_len: 1262}, {kv_len: 842}, {kv_len: 998}, {kv_len: 1182},
       {kv_len: 1616}]
    # A long chunk beside 48 single tokens
    - [{q_len: 2048, kv_len: 6144}, {kv_len: 3095}, {kv_len: 2618}, {kv_len: 2174}, {kv_len: 2825}, {kv_len: 573},
       {kv_len: 1321}, {kv_len: 1366}, {kv_len: 1057}, {kv_len: 2368}, {kv_len: 1294}, {kv_len: 1020}, {kv_len: 2944},
       {kv_len: 1295}, {kv_len: 1606}, {kv_len: 822}, {kv_len: 2966}, {kv_len: 1877}, {kv_len: 3948}, {kv_len: 5924},
       {kv_len: 2618}, {kv_len: 1513}, {kv_len: 1206}, {kv_len: 4389}, {kv_len: 1645}, {kv_len: 2564}, {kv_len: 2085},
       {kv_len: 306}, {kv_len: 1983}, {kv_len: 1996}, {kv_len: 2039}, {kv_len: 1705}, {kv_len: 2079}, {kv_len: 1072},
       {kv_len: 2531}, {kv_len: 1398}, {kv_len: 1999}, {kv_len: 4408}, {kv_len: 2060}, {kv_len: 1062}, {kv_len: 2231},
       {kv_len: 851}, {kv_len: 2007}, {kv_len: 3866}, {kv_len: 1046}, {kv_len: 1694}, {kv_len: 1152}, {kv_len: 2009},
       {kv_len: 2184}]
    # Eight prompts
    - [{q_len: 688, kv_len: 688}, {q_len: 541, kv_len: 541}, {q_len: 229, kv_len: 229}, {q_len: 389, kv_len: 389},
       {q_len: 497, kv_len: 497}, {q_len: 965, kv_len: 965}, {q_len: 217, kv_len: 217}, {q_len: 1117, kv_len: 1117}]
workloads:
  - name: 16-bit
    cases:
      - {heads: 32, kv_heads: 8}
      - {heads: [8, 16], kv_heads: 1}
      - {heads: 28, kv_heads: 4}
      - {heads: 24, kv_heads: 2}
      - {heads: 16, kv_heads: 2, head_dim: 256}
      - {heads: 32, kv_heads: 8, head_dim: 64}
      - {heads: 64, kv_heads: 8, head_dim: 64, sinks: true, window: [none, 127]}
      - {heads: 32, kv_heads: 16, window: 1023}
      - {heads: 16, kv_heads: 8, head_dim: 256, softcap: 50}
      - {heads: 32, kv_heads: 32, head_dim: 96}
    kernels: [fused]
    gates: &gates
      - {kernel: fused, metric: speedup, min: 1.2, over: geomean}
      - {kernel: fused, metric: speedup, min: 0.96}
      - {kernel: fused, metric: rel_error, max: 5e-3}
  # FA3 reads this cache only with q in e4m3. Ours stays in 16 bits.
  - name: fp8-cache
    baseline: vllm-fa3-fp8
    kv_dtype: e4m3
    cases:
      - {heads: 32, kv_heads: 8}
      - {heads: 16, kv_heads: 1}
    kernels: [fused]
    gates: *gates
