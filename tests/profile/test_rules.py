"""The rules for which no stored call has the fault, on stored calls with one figure changed."""

from dataclasses import replace

import pytest

from fabench.results import read_run
from fabench.verdict.diagnosis import diagnose
from fabench.verdict.profiled_call import calls_of


@pytest.fixture
def changed(profiled, suite_of, tmp_path):
    """FA3's prefill beside itself, with other figures for its fill, its main launch and that one's counters."""
    profiled(suite=suite_of("prefill-fa3", baseline="fa3"))
    call = calls_of(read_run(tmp_path / "out"))[1]

    def change(speedup, fill=None, main=None, counters=None):
        first, second = call.profile.launches
        main = {"counters": second.counters.model_copy(update=counters), **(main or {})}
        profile = call.profile.model_copy(
            update={"launches": (first.model_copy(update=fill), second.model_copy(update=main))}
        )
        return diagnose(replace(call, profile=profile, record=call.record.model_copy(update={"speedup": speedup})))

    return change


@pytest.mark.parametrize(
    ("speedup", "figures", "cause"),
    [
        (0.9, {"fill": {"time_us": 22}}, "other-launches"),
        (1.0, {"fill": {"time_us": 22}}, None),  # no loss to explain
        (0.5, {"fill": {"time_us": 22}}, None),  # too little of the loss
        (0.6, {"main": {"waves": 1.1}, "counters": {"idle_pct": 40}}, "last-wave"),
        (0.6, {"main": {"waves": 7.9}, "counters": {"idle_pct": 40}}, "imbalance"),
        (0.5, {"main": {"time_us": 400}}, "extra-products"),
        (0.5, {"main": {"time_us": 400}, "counters": {"units_pct": {"tensor cores": 40}}}, None),
        (0.5, {"counters": {"wavefronts_ratio": 4, "units_pct": {"L1 and shared memory": 5}}}, None),
        (0.5, {"counters": {"sectors_ratio": 4, "units_pct": {"L1 and shared memory": 5}}}, None),
        (0.5, {"counters": {"dram_bytes": 5e8, "units_pct": {"HBM": 70}}}, "rereads"),
    ],
)
def test_a_fault_counts_only_where_it_costs_time(changed, speedup, figures, cause):
    assert changed(speedup, **figures).cause == cause
