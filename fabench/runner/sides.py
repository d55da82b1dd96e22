"""One revision, made ready to be measured: checked out, with its own definitions of the kernels, and built."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fabench.errors import FabenchError, SuiteError
from fabench.results import Record
from fabench.revisions.build import installs_project
from fabench.revisions.checkout import Revision, check_out, copy_working_tree, submodules, working_tree
from fabench.revisions.git import succeeds
from fabench.revisions.imports import file_of, holds_module
from fabench.runner.building import build, command_of, kernels_of
from fabench.suite import Case, KernelSpec, Suite, load_suite


class Side:
    """`suite` is the one at `path` as it is now, and `name` None is the working tree.

    `self.suite` has the same cases, and this revision's definitions of the kernels. A `Pair` times two sides.
    """

    def __init__(self, repository: Path, name: str | None, scratch: Path, suite: Suite, path: Path) -> None:
        self.scratch = scratch
        self.remarks: list[str] = []
        self.revision: Revision
        if name is not None:
            self.revision, missing = check_out(repository, name, scratch)
            self.remarks += [f"in {name}, {each}" for each in missing]
        elif any(map(command_of, kernels_of(suite))):
            self.revision = copy_working_tree(repository, scratch)
        else:
            self.revision = working_tree(repository, scratch)
        self._own = suite if name is None else self._own_suite(path)
        kernels = {name: self._definition(spec) for name, spec in suite.kernels.items()}
        self.suite = suite.model_copy(update={"kernels": kernels})

    def holds(self, kernel: str) -> bool:
        """Whether any of a kernel's code comes from the repository."""
        spec = self.suite.kernel(kernel)
        if spec.call is None:
            return spec.is_own and holds_module(self.revision, "fused_mqa")
        return bool(command_of(spec)) or any(self._holds(each, self.suite.home_of(spec)) for each in spec.functions)

    def predates(self, kernel: str, later: "Side") -> bool:
        """Whether a kernel is new in the later revision: this one's suite does not define it, and its code is new."""
        spec = later.suite.kernel(kernel)
        if self._own and kernel in self._own.kernels:
            return False
        return any(self.lacks(target, later.suite.home_of(spec), later) for target in spec.functions)

    def omits(self, kernel: str) -> bool:
        """Whether this revision has the suite, and no such kernel in it."""
        spec = self.suite.kernels.get(kernel)
        return bool(self._own and spec and spec.relative_to == "suite" and kernel not in self._own.kernels)

    def lacks(self, target: str, home: Path, later: "Side") -> bool:
        """Whether a function is in the later revision's sources and not in this one's. Ask before either is built."""
        theirs = file_of(later.revision, target, home)
        if theirs is None or not theirs.is_relative_to(later.revision.root):
            return False
        name = theirs.relative_to(later.revision.root)
        if succeeds(later.revision.repository, "check-ignore", "--quiet", "--", str(name)):
            return False
        if (ours := file_of(self.revision, target, home)) is None:
            holders = (self.revision.root / path for path in submodules(self.revision.root) if path in name.parents)
            return all((folder / ".git").exists() for folder in holders)
        function = re.compile(rb"\b%b\b" % target.rpartition(":")[2].partition(".")[0].encode())
        return bool(function.search(theirs.read_bytes())) and not function.search(ours.read_bytes())

    def borrowed(self, kernel: str) -> KernelSpec | str | None:
        """What it takes from today's definition of a kernel: all of it, its `build`, or nothing."""
        spec = self.suite.kernel(kernel)
        if not self._own or spec.relative_to != "suite" or kernel not in self._own.kernels:
            return spec
        return None if self._own.kernels[kernel].build else spec.build

    def build(self, kernels: Collection[str]) -> None:
        specs = [self.suite.kernel(name) for name in kernels]
        for spec in specs:
            if installs_project(command_of(spec) or ""):
                raise FabenchError(
                    f"kernel {spec.name!r}: `{spec.build}` would install each revision over the last, and leave one "
                    "of them in your environment. Build into the checkout, as `python setup.py build_ext --inplace "
                    "--force` and `pip install --no-deps --no-build-isolation --target . .` do"
                )
        try:
            build(specs, self.revision.root, self.revision.label, self.revision.variables)
        except FabenchError as error:
            raise FabenchError("\n".join([str(error), *self.remarks])) from None

    def _own_suite(self, path: Path) -> Suite | None:
        theirs = self.revision.path_of(path)
        if theirs == path or not theirs.is_file():
            return None
        with suppress(SuiteError):
            return load_suite(theirs)
        self.remarks.append(f"{path.name} does not load as of {self.revision.label}; its kernels are defined as now")
        return None

    def _definition(self, now: KernelSpec) -> KernelSpec:
        """A `build` that was added to the suite later serves the revisions before it too."""
        own = self._own.kernels.get(now.name, now) if self._own and now.relative_to == "suite" else now
        return own.model_copy(update={"build": own.build or now.build}) if own.call else own

    def _holds(self, target: str, home: Path) -> bool:
        place = target.rpartition(":")[0]
        if place.endswith(".py"):
            return self.revision.holds((home / Path(place).expanduser()).resolve())
        return holds_module(self.revision, place.partition(".")[0], [home.resolve(), Path.cwd().resolve()])


class Additions:
    """The kernels, masks and scores that a later revision brings. Make it before either revision is built."""

    def __init__(self, side: Side, later: Side, kernels: Collection[str], cases: Collection[Case]) -> None:
        self._side = side
        self.kernels = {name for name in kernels if side.predates(name, later)}
        targets = {target for case in cases for target in case.functions}
        self._functions = {each for each in targets if side.lacks(each, later.suite.resolve("."), later)}

    def excused(self, record: Record) -> Record:
        """The earlier revision's record, which is `unsupported` if it failed for lack of one of them."""
        # A new kernel may also be an old function with `args` that it did not take.
        is_new = record.kernel in self.kernels or (record.status == "crashed" and self._side.omits(record.kernel))
        new = [record.kernel] if is_new else sorted(self._functions.intersection(record.case.functions))
        if new and record.status != "ok":
            return record.failed("unsupported", f"{self._side.revision.label} does not have {new[0]} yet")
        return record
