"""Lists under a kernel's settings or `args`."""

import pytest

from fabench.errors import SuiteError
from fabench.suite import parse_suite

MINE = "mine: {call: 'k.py:f', args: {block: [64, 128], mode: [a, ~], window: [[8, 0]], fast: yes}}"
VARIANTS = [f"mine block={block} mode={mode}" for block in (64, 128) for mode in ("a", "null")]


def parse(kernel, keys="kernels: mine", **flags):
    return parse_suite(f"kernels:\n  {kernel}\nworkloads:\n  - {{kv_len: 8, {keys}}}", **flags)


def test_args_multiply_out_and_a_nested_list_is_one_value():
    suite = parse(MINE)
    assert suite.workloads[0].kernels == ("sdpa", *VARIANTS)
    last = suite.kernel(VARIANTS[-1])
    assert (last.variant_of, last.args) == ("mine", {"block": 128, "mode": None, "window": [8, 0], "fast": True})


def test_settings_multiply_out_and_one_value_keeps_the_name():
    specs = parse("mine: {use: fused, block_q: [1K, 64], pingpong: no}").kernels
    assert [spec.options for spec in specs.values()] == [{"block_q": size, "pingpong": False} for size in (1024, 64)]
    assert parse("mine: {use: fused, block_q: [64]}").kernel("mine").options == {"block_q": 64}


def test_a_gate_a_profile_and_a_flag_take_every_variant_or_a_named_one():
    gate = f"{{kernel: mine, metric: speedup, min: 1}}, {{kernel: sdpa, vs: {VARIANTS[1]}, metric: speedup, max: 1}}"
    [workload] = parse(MINE, f"kernels: mine, profile: {{kernel: mine}}, gates: [{gate}]").workloads
    assert [gate.vs or gate.kernel for gate in workload.gates] == [*VARIANTS, VARIANTS[1]]
    assert workload.profile == {"kernel": tuple(VARIANTS)}
    assert parse(MINE, "kernels: sdpa", kernels=["mine"], baseline=VARIANTS[0]).workloads[0].kernels[1:] == (
        "sdpa",
        *VARIANTS[1:],
    )


@pytest.mark.parametrize(
    ("kernel", "keys", "message"),
    [
        (MINE, "kernels: sdpa, baseline: mine", ":4: 'mine' stands for 4 variants.*such as 'mine block=64 mode=a'"),
        ("mine: {call: 'k.py:f', args: {a: [1, 1]}}", "kernels: mine", r":2: .*listed twice; write \[\[1, 1\]\]"),
        (
            f"mine: {{use: fused-fp8, seed: {list(range(20))}, iterations: {list(range(20))}}}",
            "kernels: mine",
            "400 variants",
        ),
        (
            "mine: {use: fused, block_q: [32, 64]}\n  mine block_q=32: {use: fa2}",
            "kernels: mine",
            "another kernel's name",
        ),
    ],
)
def test_a_mistake_is_an_error_with_its_line(kernel, keys, message):
    with pytest.raises(SuiteError, match=message):
        parse(kernel, keys)
