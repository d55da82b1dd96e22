"""From stored timelines and Nsight Compute's pages to launches and lines."""

import json

import pytest

from fabench import ncu
from fabench.measure.launches import read_launches, within
from fabench.ncu.launch_counters import with_counters
from fabench.ncu.source_lines import hottest_lines
from fabench.results.launches import function_name
from tests.profile.stored_gpu import CALLS, PLANTED, STORED, timeline

COUNTED = ncu.read_report(STORED / "counters.csv").launches
LIMITS = {"registers": "registers", "shared memory": "shared_mem", "warps": "warps", "blocks": "blocks"}


def launches_of(name):
    stored = timeline(name)
    return read_launches(stored.trace, stored.calls, stored.local_bytes)


def counted(name):
    return [launch for launch in COUNTED if f">:{name.replace('-', '_')}:" in launch.nvtx]


def page(name):
    return (STORED / f"{name}.source.csv").read_text()


@pytest.mark.parametrize("name", [name for name in CALLS if counted(name)])
def test_occupancy_from_the_timeline_alone_is_what_ncu_says(name):
    paired = [each for each in with_counters(launches_of(name), counted(name)) if each.counters]
    assert len(paired) == len(counted(name))
    for launch in paired:
        theirs = COUNTED[launch.counters.report_id]
        limits = {ours: theirs.number(f"launch__occupancy_limit_{key}") for ours, key in LIMITS.items()}
        assert launch.blocks_per_sm == min(limits.values())
        # ncu also counts shared memory as a limit where the driver has only set aside no more than is needed.
        binding = {key for key, limit in limits.items() if limit == launch.blocks_per_sm}
        assert set(launch.limited_by) in (binding, binding - {"shared memory"} or None)
        assert launch.waves == pytest.approx(theirs.number("launch__waves_per_multiprocessor"), abs=0.01)


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call["timing"] == "graph"])
def test_times_and_gaps_add_up_to_the_timed_call(name):
    span_us = sum(launch.time_us + launch.gap_us for launch in launches_of(name))
    assert span_us == pytest.approx(CALLS[name]["latency_us"], rel=0.05)


def test_a_launch_has_what_the_compiler_knows():
    (launch,) = launches_of("spills")
    assert (launch.registers, launch.local_bytes, launch.shared_bytes, launch.blocks) == (32, 224, 38912, 512)
    assert launches_of("bank-conflicts")[0].last_wave_waste_pct == pytest.approx(100 * (1 - 512 / (2 * 3 * 132)))


def test_many_launches_of_one_function_are_taken_together_and_a_few_stay_apart():
    assert [(each.count, each.blocks) for each in launches_of("many-launches")] == [(64, 8)]
    names = [function_name(each.name) for each in launches_of("short-unfused")]
    assert (len(names), names[:3], names[5]) == (8, ["elementwise_kernel"] * 2 + ["Memset"], "softmax_warp_forward")
    assert [function_name(each.name) for each in launches_of("decode-fa3")] == [
        "FlashAttnFwdSm90",
        "FlashAttnFwdCombine",
    ]


def test_the_profilers_own_delays_do_not_count_as_gaps():
    traced = launches_of("short-waits")
    assert sum(each.time_us + each.gap_us for each in traced) > 150
    assert sum(each.time_us + each.gap_us for each in within(traced, 91.5)) == pytest.approx(91.5, abs=0.01)
    assert within(traced, 1000) == traced


def test_launches_that_overlap_count_each_microsecond_once():
    trace = json.loads(timeline("none").trace)
    first = trace["traceEvents"][0]
    trace["traceEvents"] = [first | {"ts": ts, "dur": dur} for ts, dur in ((0, 100), (40, 80), (50, 10), (130, 5))]
    launches = read_launches(json.dumps(trace).encode(), 1, {})
    assert [(each.time_us, each.gap_us) for each in launches] == [(100, 0), (20, 0), (0, 0), (5, 10)]


@pytest.mark.parametrize(
    ("fault", "field", "source", "stall"),
    [
        ("bank-conflicts", "conflicts_pct", "tl.gather(", "mio_throttle"),
        ("uncoalesced", "uncoalesced_pct", "tl.load(K + cache + key", "long_scoreboard"),
    ],
)
def test_the_hottest_line_is_the_planted_one(fault, field, source, stall):
    hottest = hottest_lines(page(fault))[0]
    assert (getattr(hottest, field), hottest.stall, source in hottest.text) == (100, stall, True)
    assert (PLANTED / "decode.py").read_text().splitlines()[hottest.line - 1].strip() == hottest.text


def test_a_line_keeps_its_quotes_and_its_figures():
    text = 'f("a","b", -float("inf"))'
    before = hottest_lines(page("none"))[0]
    assert hottest_lines(page("none").replace(before.text, text))[0] == before.model_copy(update={"text": text})


def test_a_function_from_cudas_headers_shows_at_the_kernels_own_line():
    lines = hottest_lines(page("cuda"))
    assert {line.file for line in lines} == {"attn.cu"}
    assert (lines[0].line, lines[0].samples_pct, lines[0].stall) == (25, 61.1, "long_scoreboard")
    assert lines[0].text.startswith("[cuda_fp16.hpp, inlined near] const size_t at =")


def test_a_kernel_without_line_information_has_no_lines():
    assert hottest_lines(page("prefill-cudnn")) == ()
