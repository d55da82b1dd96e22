from pathlib import Path

import pytest

from fabench.ncu import Launch, counters, read_report, summarise

SAMPLES = Path(__file__).parent / "samples"
CAPACITY = 233_472


@pytest.fixture(scope="module")
def launches():
    return read_report(SAMPLES / "raw_base.csv").launches


def test_figures_of_fa3s_prefill(launches):
    figures = summarise([launches[1]])
    assert figures.dram_bytes == 35_706_368 + 7_369_216
    assert figures.sram_pct == pytest.approx(100 * 167_936 / CAPACITY)
    assert figures.bank_conflict_pct == pytest.approx(100 * 8306 / 22_607_728)
    assert figures.tensor_pct == 79.71


def test_a_call_of_two_launches_adds_bytes_and_weighs_shares_by_duration(launches):
    figures = summarise(launches[2:4])
    assert figures.launches == 2
    assert figures.dram_bytes == 67_172_864 + 2_444_544 + 1_779_968
    # Five blocks of the combine kernel would fit on an SM, but its grid has four for 132 SMs.
    assert figures.sram_pct == pytest.approx(100 * (217_088 * 23_488 + 21_632 * 16_096) / 39_584 / CAPACITY)
    assert figures.tensor_pct == pytest.approx(37.92 * 23_488 / 39_584)


def test_several_resident_blocks_count():
    metrics = dict.fromkeys(counters.BLOCK_LIMITS, 16) | {
        "launch__occupancy_limit_registers": 3,
        counters.SHARED_PER_BLOCK: 50_000,
        counters.SHARED_PER_SM: 200_000,
        counters.GRID_SIZE: 1000,
        counters.SM_COUNT: 100,
        counters.WAVEFRONTS_PCT: 40.0,
    }
    figures = summarise([Launch("k", metrics)])
    assert (figures.sram_pct, figures.sram_bandwidth_pct) == (75, 40)


def test_the_details_page_gives_what_the_raw_page_does(launches):
    (launch,) = read_report(SAMPLES / "details.csv").launches
    labels_only = Launch("k", {k: v for k, v in launch.metrics.items() if "__" not in k}, capability="9.0")
    for figures in (summarise([launch]), summarise([labels_only])):
        assert figures.sram_pct == pytest.approx(summarise([launches[4]]).sram_pct, rel=1e-3)
        assert figures.dram_bytes == pytest.approx(summarise([launches[4]]).dram_bytes, rel=1e-2)


# Of the counters that differ, those that `ncu --query-metrics --chips` lists in release 2026.1.
DRAM, TENSOR_READS = "dram__bytes", "l1tex__data_pipe_tc_wavefronts_mem_shared"
CHIPS = {"8.0": {DRAM}, "8.7": set(), "9.0": {DRAM}, "10.0": {DRAM, TENSOR_READS}, "10.3": {DRAM, TENSOR_READS}}
CHIPS |= {"11.0": {TENSOR_READS}, "12.0": {DRAM}, "12.1": set()}


@pytest.mark.parametrize("capability", CHIPS)
def test_each_gpu_is_asked_for_the_counters_that_it_has(capability):
    asked = {name.partition(".")[0] for name in counters.metrics_of(capability)}
    assert {name for name in asked if name.startswith("dram") or "_tc_" in name} == CHIPS[capability]


@pytest.mark.parametrize("capability", ["10.0", "10.3"])
def test_the_tensor_cores_reads_of_shared_memory_count_where_they_have_their_own_counter(capability):
    loads = {counters.WAVEFRONTS: 100, counters.WAVEFRONTS_PCT: 5.0, counters.CONFLICTS: 10}
    tensor = {counters.TENSOR_WAVEFRONTS: 900, counters.TENSOR_WAVEFRONTS_PCT: 45.0}
    figures = summarise([Launch("k", loads | tensor, capability=capability)])
    assert (figures.sram_bandwidth_pct, figures.bank_conflict_pct) == (50, 1)
    assert summarise([Launch("k", loads, capability=capability)]).sram_bandwidth_pct is None


@pytest.mark.parametrize(("capability", "kib"), [("10.3", 228), ("12.0", 100)])
def test_newer_gpus_have_their_capacity_and_their_bytes(capability, kib):
    metrics = {counters.SHARED_PER_BLOCK: 50 * 1024, "launch__occupancy_limit_shared_mem": 1}
    metrics |= {"dram__bytes_op_read.sum": 3, "dram__bytes_op_write.sum": 4}
    figures = summarise([Launch("k", metrics, capability=capability)])
    assert (figures.sram_pct, figures.dram_bytes) == (pytest.approx(100 * 50 / kib), 7)


def test_one_launch_without_a_metric_empties_the_figure(launches):
    figures = summarise([launches[1], Launch("k", {counters.DURATION: 5})])
    assert (figures.dram_bytes, figures.sram_pct, figures.tensor_pct, figures.bank_conflict_pct) == (None,) * 4


def test_profiled_durations_stay_out_of_the_figures(launches):
    assert not any("duration" in name or "latency" in name for name in vars(summarise(launches)))
