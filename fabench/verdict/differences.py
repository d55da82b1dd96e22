"""What differs between two runs besides the kernels' speed, and so may explain a change."""

from collections.abc import Mapping

from fabench.results import Record, Run
from fabench.suite import Suite


def same_gpu(old: Run, new: Run) -> bool:
    """Whether both ran on one model of GPU."""
    was, now = old.environment, new.environment
    return was.device == now.device == "cuda" and was.gpu is not None and was.gpu == now.gpu


def same_card(old: Run, new: Run) -> bool:
    """Whether their latencies can be compared: two cards of one model differ by more than a tolerance."""
    return same_gpu(old, new) and old.environment.card is not None and old.environment.card == new.environment.card


def card_of(run: Run, record: Record) -> str | None:
    """Records of earlier releases name none, and have the run's."""
    return record.card or run.environment.card


def on_one_card(old: Run, new: Run, before: Record, after: Record) -> bool:
    """`same_card` for two records, since a run may have several cards."""
    card = card_of(old, before)
    return same_gpu(old, new) and card is not None and card == card_of(new, after)


def paired(old: Run, new: Run) -> bool:
    """Whether the two were timed against each other, round by round."""
    return old.info.paired is not None and old.info.paired == new.info.paired


def mixed_pacings(old: Suite, new: Suite) -> str | None:
    if old.pacing == new.pacing:
        return None
    return f"the old run's pacing is {old.pacing} and the new one's {new.pacing}, and their times do not compare"


def differences(old: Run, new: Run) -> list[str]:
    was, now = old.environment, new.environment
    notices = []
    if was.device != now.device:
        notices.append("One run is from a CPU and one from a GPU: only errors and statuses are judged.")
    elif mixed := mixed_pacings(old.suite, new.suite):
        notices.append(f"Only errors and statuses are judged: {mixed}.")
    elif paired(old, new):
        notices += ["No speed result: these are wall times on a CPU."] * (now.device == "cpu")
    elif now.device == "cpu":
        notices.append("No speed result: both runs are from a CPU. Speedups are judged, and latencies are not.")
    elif not same_gpu(old, new):
        notices.append(
            f"The GPUs differ ({was.gpu}, now {now.gpu}): speedups over the in-run baseline are judged, "
            "and latencies are not."
        )
    elif not same_card(old, new):
        twins = ((old.record(after.case_id, after.kernel), after) for after in new.records)
        if any(before and on_one_card(old, new, before, after) for before, after in twins):
            notices.append("Several cards measured: a latency is judged only where its case met the same card again.")
        else:
            notices.append("The runs do not name the same card: speedups are judged, and latencies are not.")
    old_workloads = {workload.name: workload for workload in old.suite.workloads}
    shared = [(old_workloads[w.name], w) for w in new.suite.workloads if w.name in old_workloads]
    kernels = old.suite.kernels.keys() & new.suite.kernels.keys()
    groups = {
        "Baselines": _changed({a.name: a.baseline for a, _ in shared}, {b.name: b.baseline for _, b in shared}),
        "Versions": _changed(_software(old), _software(new)),
        "Settings": _changed(_settings(old), _settings(new)),
        "Kernel definitions": sorted(name for name in kernels if old.suite.kernels[name] != new.suite.kernels[name]),
    }
    notices += [f"{title} differ: {'; '.join(items)}." for title, items in groups.items() if items]
    return notices


def _software(run: Run) -> dict[str, object]:
    return {**run.environment.versions, "driver": run.environment.driver, "FA3 source": run.environment.fa3_source}


def _settings(run: Run) -> dict[str, object]:
    return {**run.info.settings, "power_limit_w": run.environment.power_limit_w}


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> object:
        return "absent" if value is None else value

    pairs = {key: (shown(old.get(key)), shown(new.get(key))) for key in {**old, **new}}
    return [f"{key} was {was}, now {now}" for key, (was, now) in pairs.items() if was != now]
