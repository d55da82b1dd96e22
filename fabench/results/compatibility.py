"""Whether measurements from two sweeps may share one run folder."""

from collections.abc import Iterable, Mapping

from fabench.results.info import Environment, RunInfo
from fabench.suite import Suite

# Those that decide how fast a kernel runs.
_PACKAGES = ("fabench", "torch", "triton", "cudnn", "fa3", "vllm", "fa4", "flashinfer")


def differences(old: RunInfo, new: RunInfo) -> list[str]:
    """What keeps the two apart, each as a phrase. Their shards are the caller's to judge."""
    pairs = {
        "--only": (old.selection.only, new.selection.only),
        "--no-profile": (not old.selection.profile, not new.selection.profile),
    }
    changes = [
        *((name, *pair) for name, pair in pairs.items()),
        *((name, old.settings.get(name), new.settings.get(name)) for name in sorted(old.settings | new.settings)),
    ]
    found = machine_differences(old.environment, new.environment) + _phrases(changes)
    changed = changed_sources(old.sources | old.loaded, new.sources | new.loaded)
    found += [f"{name} has changed" for name in changed]
    return _suite_differences(old.suite, new.suite) + found


def machine_differences(old: Environment, new: Environment) -> list[str]:
    """Two cards of one model, with the same software, have none."""
    models: list[tuple[str, object, object]] = [("the GPU", old.gpu, new.gpu)]
    if old.gpu == new.gpu:  # which the slices of a partitioned GPU may share
        models.append(("the number of SMs", old.sm_count, new.sm_count))
    return _phrases([*models, *((name, old.versions.get(name), new.versions.get(name)) for name in _PACKAGES)])


def _phrases(changes: Iterable[tuple[str, object, object]]) -> list[str]:
    return [f"{name} differs ({before} and {after})" for name, before, after in changes if before != after]


def changed_sources(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A file that only one of the two has is no change: an earlier release stored none."""
    return [name for name, digest in old.items() if new.get(name, digest) != digest]


def _suite_differences(old: Suite, new: Suite) -> list[str]:
    keys = (key for key in Suite.model_fields if key not in ("workloads", "folder"))
    parts = [key for key in keys if getattr(old, key) != getattr(new, key)]
    if [workload.name for workload in old.workloads] != [workload.name for workload in new.workloads]:
        parts.append("workloads")
    else:
        for before, after in zip(old.workloads, new.workloads, strict=True):
            ours, theirs = before.model_dump(), after.model_dump()
            parts += [f"{key} of workload {before.name!r}" for key in ours if ours[key] != theirs[key]]
    return [f"the suite differs ({', '.join(parts)})"] if parts else []
