"""A suite with the git repository that holds its kernels, for the commands that compare revisions."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from fabench.errors import FabenchError
from fabench.revisions.checkout import repository_of
from fabench.revisions.git import GitError
from fabench.revisions.imports import is_installed
from fabench.runner.building import kernels_of
from fabench.runner.sides import Side
from fabench.suite import Suite, Workload, load_suite
from fabench.suite.loader import find_suite


class Project:
    """`added` are the kernels of `--kernel`."""

    def __init__(self, file: str, added: Sequence[str] = ()) -> None:
        self.suite = load_suite(file, kernels=added)
        self.path = find_suite(file).resolve()
        self.repository = _repository(self.suite, None if self.path != Path(file).resolve() else self.path.parent)

    def side(self, name: str | None, scratch: Path) -> Side:
        """A revision in the folder `scratch`. None is the working tree."""
        return Side(self.repository, name, scratch, self.suite, self.path)

    def revised(self, sides: Collection[Side]) -> tuple[Suite, tuple[str, ...]]:
        """The suite with just the kernels whose code the sides hold, and the user's kernels that this leaves out."""
        specs = kernels_of(self.suite)
        revised = {spec.name for spec in specs if any(side.holds(spec.name) for side in sides)}
        outside = [spec for spec in specs if spec.call and spec.name not in revised]
        for spec in outside:
            if spec.relative_to == "cwd":
                raise FabenchError(f"--kernel {spec.name}: {self.repository} does not hold the code of {spec.call}")
        if not revised:
            raise FabenchError(
                f"{self.repository} holds the code of none of this suite's kernels, so both revisions would run the "
                "same. Name yours with --kernel NAME=file.py:function, or with `call:` in a suite beside it"
            )
        return with_kernels(self.suite, revised), tuple(dict.fromkeys(spec.variant_of or spec.name for spec in outside))


def with_kernels(suite: Suite, chosen: Collection[str]) -> Suite:
    """Just these, in alternation, with no gates and no profiles."""
    workloads = [
        Workload(name=workload.name, baseline=kernels[0], kernels=kernels, cases=workload.cases)
        for workload in suite.workloads
        if (kernels := tuple(kernel for kernel in workload.kernels if kernel in chosen))
    ]
    return suite.model_copy(update={"workloads": tuple(workloads), "pacing": "alternating"})


def _repository(suite: Suite, folder: Path | None) -> Path:
    """The suite's, given its `folder`. A bundled suite, or one elsewhere than `--kernel`'s file, takes the user's."""
    typed = [spec.call.rpartition(":")[0] for spec in suite.kernels.values() if spec.call and spec.relative_to == "cwd"]
    if folder is None or is_installed(folder):
        return repository_of(Path.cwd())
    if not typed:
        return repository_of(folder)
    with suppress(GitError):
        own = repository_of(folder)
        places = [Path(os.path.expanduser(place)) if place.endswith(".py") else Path.cwd() for place in typed]
        if all(place.resolve().is_relative_to(own) for place in places):
            return own
    return repository_of(Path.cwd())
