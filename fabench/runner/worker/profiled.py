"""The program that Nsight Compute runs: one call per job, alone inside an NVTX start/end range."""

import faulthandler
import fcntl
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import nvtx

from fabench.revisions.imports import enter
from fabench.runner.protocol import ProfileJob, failed_mark, finished_mark
from fabench.suite import Suite

if TYPE_CHECKING:
    import torch


def main(plan: Path) -> None:
    opening, jobs = pickle.loads(plan.read_bytes())
    threading.Thread(target=_end_with_sweep, args=[os.open(plan, os.O_RDONLY)], daemon=True).start()
    if opening.revision is not None:
        enter(opening.revision)
    from fabench.runner.worker.device import take_device  # only now, since it imports torch

    device = take_device(opening.device)
    # Replaying a launch saves and restores all device memory, so only one case's tensors exist at a time.
    for _, jobs_of_case in groupby(jobs, key=lambda job: job.record.case_id):
        _run_case(opening.suite, list(jobs_of_case), device)


def _end_with_sweep(plan: int) -> None:
    fcntl.flock(plan, fcntl.LOCK_SH)
    os._exit(1)


def _run_case(suite: Suite, jobs: Sequence[ProfileJob], device: "torch.device") -> None:
    # Only now: Triton reads TRITON_INTERPRET on import.
    from fabench.check.faults import describe_error
    from fabench.contenders import load_contender
    from fabench.inputs.generate import make_inputs
    from fabench.measure.replay import synchronize
    from fabench.runner.worker.device import is_healthy, release_memory

    inputs = make_inputs(suite, jobs[0].record.case, device)

    def run(job: ProfileJob) -> None:
        contender = load_contender(suite, job.record.kernel, device, job.record.case.op)
        call = contender.bind(contender.prepare(inputs), job.record.settings)
        call()  # a first call may also compile, tune or fill a workspace
        synchronize(device)
        release_memory(device)
        marked = nvtx.start_range(job.name)
        try:
            call()
            synchronize(device)
        finally:
            nvtx.end_range(marked)

    for job in jobs:
        faulthandler.dump_traceback_later(suite.timeout_s, exit=True)
        try:
            run(job)
            print(finished_mark(job), end="", flush=True)
        except Exception as error:
            if not is_healthy(device):
                raise
            print(failed_mark(job) + describe_error(error), flush=True)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
