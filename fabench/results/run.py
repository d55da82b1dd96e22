"""A run in memory: its records, joined with their profiles."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fabench.results.info import RunInfo
from fabench.results.launches import LaunchProfile
from fabench.results.record import Profile, ProfileFigures, Record
from fabench.suite import Case, Suite


class Run:
    """Of several records or profiles for one case and kernel, the last counts."""

    def __init__(
        self,
        info: RunInfo,
        records: Iterable[Record],
        profiles: Iterable[Profile | LaunchProfile] = (),
        folder: Path | None = None,
    ) -> None:
        self.info = info
        self.suite = info.suite
        self.environment = info.environment
        self.folder = folder
        self.cases = info.selection.cases(info.suite)
        self._lines = lines = list(profiles)
        self.profiles = {(each.case_id, each.kernel): each for each in lines if isinstance(each, Profile)}
        self.launch_profiles = {(each.case_id, each.kernel): each for each in lines if isinstance(each, LaunchProfile)}
        self._selected = {case.case_id for case in self.cases}
        self._workloads = {workload.name: workload for workload in info.suite.workloads}
        self._records = {(record.case_id, record.kernel): self._joined(record) for record in records}
        order = {case.case_id: index for index, case in enumerate(self.cases)}
        self.records = sorted(self._records.values(), key=lambda record: order.get(record.case_id, len(order)))

    def record(self, case_id: str, kernel: str) -> Record | None:
        return self._records.get((case_id, kernel))

    def launches(self, record: Record | None) -> LaunchProfile | None:
        """The record's profile launch by launch, if it has one with a launch."""
        profile = self.launch_profiles.get((record.case_id, record.kernel)) if record else None
        return profile if profile and profile.launches else None

    def under(self, suite: Suite) -> "Run":
        """The same measurements, under a suite that has other gates."""
        return Run(self.info.model_copy(update={"suite": suite}), self.records, self._lines, self.folder)

    def left_out(self, case: Case) -> bool:
        """Whether the user kept this case of the suite out of the run, with `--only` or `--shard`."""
        return case.case_id not in self._selected

    def pending_cases(self) -> list[Case]:
        """The chosen cases that lack a record."""
        return [
            case
            for case in self.cases
            if any((case.case_id, kernel) not in self._records for kernel in self._workloads[case.workload].kernels)
        ]

    def pending_profiles(self) -> list[Record]:
        """The `ok` records that are to be profiled and have no profile, good or failed."""
        return [
            record
            for record in self.records
            if record.status == "ok"
            and self._wants_profile(record)
            and (record.case_id, record.kernel) not in self.profiles
        ]

    @property
    def finished(self) -> bool:
        return not self.pending_cases() and not self.pending_profiles()

    def _wants_profile(self, record: Record) -> bool:
        workload = self._workloads[record.case.workload]
        return self.info.selection.profile and workload.profiles(record.case, record.kernel)

    def _joined(self, record: Record) -> Record:
        figures: dict[str, Any] = {"effective_pct": self._share_of_peak(record.effective_gbps)}
        if profile := self.profiles.get((record.case_id, record.kernel)):
            figures |= {name: getattr(profile, name) for name in ProfileFigures.model_fields}
            figures |= {"profile_status": profile.status, "profile_reason": profile.reason}
            if profile.dram_bytes is not None and record.latency_us:
                hbm_gbps = profile.dram_bytes / record.latency_us / 1e3
                figures |= {"hbm_gbps": hbm_gbps, "hbm_pct": self._share_of_peak(hbm_gbps)}
        elif self._wants_profile(record):
            reason = "the sweep stopped before profiling" if record.status == "ok" else f"status is {record.status}"
            figures |= {"profile_status": "failed", "profile_reason": reason}
        return record.model_copy(update=figures)

    def _share_of_peak(self, gbps: float | None) -> float | None:
        peak = self.environment.peak_hbm_gbps
        return 100 * gbps / peak if gbps is not None and peak else None
