"""The sweep loop, whatever spreads its cases over devices: compile, measure, profile. It alone writes the run."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from fabench.measure.rounds import Pace
from fabench.results import Environment, LaunchProfile, Profile, Record, Run, RunWriter
from fabench.revisions.native import is_binary
from fabench.runner.building import command_of, kernels_of
from fabench.runner.launch_profiling import Effort
from fabench.runner.progress import SweepProgress
from fabench.suite import Case, Suite
from fabench.verdict.losses import losses_to_explain
from fabench.verdict.wording import count

Chooser = Callable[[Run, float], tuple[Sequence[Record], Effort]]

_UNASKED_SHARE = 1 / 5  # of a sweep's whole time


def unasked_profiles(run: Run, elapsed_s: float) -> tuple[list[Record], Effort]:
    """The failed speed gates and the worst losses, each with the kernel that it lost to."""
    losses = losses_to_explain(run) if run.info.selection.profile else []
    records = {(each.case_id, each.kernel): each for loss in losses for each in loss if not run.launches(each)}
    return list(records.values()), Effort(seconds=elapsed_s * _UNASKED_SHARE / (1 - _UNASKED_SHARE))


class Executor(ABC):
    """Once made, it has checked its devices against the suite, and knows their `environment`."""

    environment: Environment
    _suite: Suite

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def settings(self) -> dict[str, str | int | float | bool]:
        """How times are taken, for run.json."""
        return Pace.on(self.environment.device, self._suite.budget_s, self._suite.slice_s, self._suite.pacing).settings

    @property
    @abstractmethod
    def sources(self) -> dict[str, str]:
        """What is measured, for run.json."""

    @property
    @abstractmethod
    def loaded(self) -> dict[str, str]:
        """The digests of the user's files that the workers have loaded so far."""

    def sweep(self, writer: RunWriter, choose: Chooser = unasked_profiles) -> None:
        """Measures and profiles whatever the run still lacks, storing each case as it ends.

        `choose` gets the run and the seconds that it took, and says which records to profile launch by launch.
        """
        began = time.monotonic()
        cases = writer.run().pending_cases()
        with SweepProgress(len(cases)) as progress:
            self.compile(cases, progress)
            for records in self.measure_all(cases, progress):
                writer.add_loaded(self._lasting_sources())
                progress.end(writer.add_case(records))
            chosen, effort = choose(writer.run(), time.monotonic() - began)
            if chosen and self.environment.device == "cuda":
                with progress.stage(f"profiling the launches of {count(len(chosen), 'call')}"):
                    for launches in self.profile_launches(chosen, effort):
                        writer.add_profile(launches)
            if records := writer.run().pending_profiles():
                with progress.stage(f"profiling {len(records)} calls"):
                    for profile in self.profile(records):
                        writer.add_profile(profile)
                        progress.profiled(profile)
            self.close()

    def _lasting_sources(self) -> dict[str, str]:
        """A build need not give the same bytes twice, so its sources stand for its products."""
        is_built = any(map(command_of, kernels_of(self._suite)))
        return {name: each for name, each in self.loaded.items() if not (is_built and is_binary(Path(name)))}

    @abstractmethod
    def compile(self, cases: Sequence[Case], progress: SweepProgress) -> None:
        """Fills Triton's cache, and is over before anything is timed."""

    @abstractmethod
    def measure_all(self, cases: Sequence[Case], progress: SweepProgress) -> Iterator[list[Record]]:
        """The records of each case, all from one device, in the order in which the cases end."""

    @abstractmethod
    def profile(self, records: Sequence[Record]) -> Iterator[Profile]:
        """One profile for each record, good or failed."""

    @abstractmethod
    def profile_launches(self, records: Sequence[Record], effort: Effort) -> list[LaunchProfile]:
        """Of as many of the records as there is time for, from the first on. Nothing may be timed afterwards."""

    @abstractmethod
    def close(self) -> None:
        """Ends every process. May be called again."""
