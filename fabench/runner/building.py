"""The `build` commands of a suite's kernels."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fabench.revisions.build import run_build
from fabench.revisions.checkout import repository_of
from fabench.revisions.git import GitError
from fabench.runner.progress import remark
from fabench.suite import Case, KernelSpec, Suite


def command_of(spec: KernelSpec) -> str | None:
    return spec.build if spec.build and spec.build.lower() != "none" else None


def kernels_of(suite: Suite, cases: Sequence[Case] | None = None) -> list[KernelSpec]:
    """Those that run these cases, or any."""
    chosen = cases and {case.workload for case in cases}
    workloads = (workload for workload in suite.workloads if not chosen or workload.name in chosen)
    return [suite.kernel(name) for name in dict.fromkeys(name for workload in workloads for name in workload.kernels)]


def builds_by_root(suite: Suite, cases: Sequence[Case] | None = None) -> dict[Path, list[KernelSpec]]:
    """The kernels that have a command, by the root of their repository. Outside git, that is the suite's folder."""
    found = defaultdict(list)
    for spec in filter(command_of, kernels_of(suite, cases)):
        root = suite.home_of(spec)
        with suppress(GitError):
            root = repository_of(root)
        found[root].append(spec)
    return found


def build_in_place(suite: Suite, cases: Sequence[Case]) -> None:
    """In the working tree, as a sweep and the tuner do."""
    for root, specs in builds_by_root(suite, cases).items():
        build(specs, root, "the working tree")


def build(specs: Iterable[KernelSpec], root: Path, label: str, variables: Mapping[str, str] | None = None) -> None:
    """A command that several kernels share runs once."""
    for command in filter(None, dict.fromkeys(map(command_of, specs))):
        remark(f"building {label}: {command}")
        began = time.monotonic()
        run_build(command, root, label, variables)
        remark(f"built in {time.monotonic() - began:.1f} s")
