"""`fabench profile`: a sweep without gates, in which every record is profiled launch by launch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from fabench.cli.commands import chosen_cases, default_folder
from fabench.errors import Exit, MachineError, worst
from fabench.report import terminal
from fabench.report.folder import write_profile
from fabench.report.profile import profile_document
from fabench.report.profile_json import profile_json
from fabench.results import Record, Run, RunInfo, RunWriter
from fabench.results.ownership import PROFILE_PAGES, check_replaceable
from fabench.results.writer import check_free
from fabench.runner import DeviceRunner
from fabench.runner.building import build_in_place
from fabench.runner.launch_profiling import Effort
from fabench.suite import Selection, Suite, load_suite
from fabench.suite.names import BUILTIN_KERNELS
from fabench.verdict import judge
from fabench.verdict.profiled_call import untraced_kernels


def profile_suite(
    file: str,
    *,
    only: str | None,
    kernels: Sequence[str],
    baseline: str | None,
    out: Path | None,
    force: bool,
    device: str | None,
    as_json: bool,
) -> int:
    suite, selection = _narrowed(load_suite(file, baseline, kernels), kernels), Selection(only=only)
    cases = chosen_cases(suite, selection)
    folder = out or default_folder(f"{suite.name[:40]} profile", selection)
    check_free(folder, force)
    check_replaceable(folder, PROFILE_PAGES)
    build_in_place(suite, cases)

    def every_record(run: Run, elapsed_s: float) -> tuple[list[Record], Effort]:
        return [record for record in run.records if record.status == "ok"], Effort(folder=folder)

    with DeviceRunner(suite, cases, device) as runner:
        if runner.environment.device != "cuda":
            raise MachineError(
                "a profile needs a CUDA GPU, and this would run on a CPU. There, `fabench sweep` checks a kernel's "
                "results, and `fabench ncu FILE` reads a profile from elsewhere"
            )
        keys: dict[str, Any] = {
            "environment": runner.environment,
            "settings": runner.settings,
            "sources": runner.sources,
        }
        with RunWriter(folder, RunInfo(selection=selection, suite=suite, **keys), force=force) as writer:
            runner.sweep(writer, every_record)
            run = writer.run()
    verdict = judge(run)
    write_profile(run, verdict, folder)
    print(f"The page, the timelines and the reports are in {folder}", file=sys.stderr, flush=True)
    if as_json:
        print(profile_json(run))
    else:
        terminal.print_document(profile_document(run, verdict, answer_last=True), Console())
    return worst(verdict.exit_code, Exit.COULD_NOT_RUN if untraced_kernels(run) else Exit.OK)


def _narrowed(suite: Suite, flags: Sequence[str]) -> Suite:
    """Without gates and whatever else only a sweep wants, and with just the kernels that `--kernel` names."""
    names = {flag if flag in suite.kernels else flag.partition("=")[0].strip() for flag in flags}
    names |= {name.lower() for name in names if name.lower() in BUILTIN_KERNELS}
    workloads = []
    for workload in suite.workloads:
        baseline, *others = workload.kernels
        kept = [name for name in others if not flags or names & {name, suite.kernel(name).variant_of}]
        workloads.append(workload.model_copy(update={"kernels": (baseline, *kept), "gates": (), "profile": None}))
    return suite.model_copy(update={"workloads": tuple(workloads), "energy": False})
