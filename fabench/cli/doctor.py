"""What works on this machine, and how to mend the rest. Kernels run in a worker, so a crash is a finding too."""

import os
from dataclasses import dataclass

from fabench import ncu
from fabench.errors import MachineError
from fabench.results import Environment, Record
from fabench.runner import DeviceRunner
from fabench.runner.profiling import profile_records
from fabench.suite import Case, Suite, Workload

_MIN_CUDA = (12, 3)
_MIN_TRITON = (3, 6)
_PEERS = {"fa3": "FA3", "cudnn": "cuDNN", "fa2": "FA2"}
_CASE = Case(workload="doctor", q_len=128, kv_len=128, heads=2, causal=True, l2="warm")
_SUITE = Suite(
    name="doctor",
    budget_s=0.1,
    slice_s=0.02,
    workloads=(Workload(name="doctor", baseline="sdpa", kernels=("sdpa", "fused", *_PEERS), cases=(_CASE,)),),
)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def run_checks() -> list[Check]:
    """Runs each kernel on a small case, and profiles one call."""
    try:
        with DeviceRunner(_SUITE, [_CASE]) as runner:
            environment = runner.environment
            records = {record.kernel: record for record in runner.measure(_CASE)}
    except MachineError as error:
        detail = str(error).partition(". Run `fabench doctor`")[0]
        return [Check("PyTorch", False, detail, "Check `nvidia-smi`; then `pip install torch triton`.")]
    return [*machine_checks(environment), *_kernel_checks(environment, records), _profiler(environment, records)]


def render(checks: list[Check]) -> str:
    width = max(len(check.name) for check in checks)
    lines = []
    for check in checks:
        lines.append(f"{'ok' if check.ok else 'NO'}  {check.name:{width}}  {check.detail}")
        if check.remedy and not check.ok:
            lines.append(f"    {'':{width}}  {check.remedy}")
    return "\n".join(lines)


def machine_checks(environment: Environment) -> list[Check]:
    versions = environment.versions
    cuda, triton = versions.get("cuda"), versions["triton"]
    return [
        Check("PyTorch", True, f"{versions['torch']} on Python {versions['python']}"),
        _gpu(environment),
        Check(
            "Driver",
            environment.driver is not None,
            environment.driver or "NVML gives none, so clocks, power and utilisation are not recorded",
            "Check `nvidia-smi`. A container needs the `utility` driver capability.",
        ),
        Check(
            "CUDA",
            cuda is not None and _release(cuda) >= _MIN_CUDA,
            cuda or "this build of PyTorch has none",
            "Install a PyTorch built for CUDA 12.3 or later: see pytorch.org/get-started.",
        ),
        _triton(triton),
    ]


def _triton(version: str) -> Check:
    if _release(version) < _MIN_TRITON:
        return Check("Triton", False, version, "Run `pip install 'triton>=3.6'`.")
    from fused_mqa.config import TRITON_RUN_ON_GPU  # loads torch

    if _release(version) in TRITON_RUN_ON_GPU:
        return Check("Triton", True, version)
    known = ", ".join(".".join(map(str, release)) for release in TRITON_RUN_ON_GPU)
    remedy = f"Install one that they have ({known}), or try them with `fabench check fused --full`."
    return Check("Triton", False, f"{version}; the kernels have never run on a GPU under this release", remedy)


def _gpu(environment: Environment) -> Check:
    if environment.gpu is None:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        detail = "PyTorch finds none" + ("" if hidden is None else f", with CUDA_VISIBLE_DEVICES={hidden!r}")
        return Check("GPU", False, detail, "`fabench sweep smoke` runs without one, in Triton's interpreter.")
    return Check(
        "GPU",
        environment.capability == "9.0",
        f"{environment.gpu}, compute capability {environment.capability}",
        "The tuned kernels and FA3 need a Hopper GPU (9.0). Here `fused` takes the portable kernels.",
    )


def _kernel_checks(environment: Environment, records: dict[str, Record]) -> list[Check]:
    origins = {"fa3": environment.fa3_source, "cudnn": environment.versions.get("cudnn")}
    checks = []
    for kernel, name in {"fused": "fused_mqa", **_PEERS}.items():
        record = records[kernel]
        if record.status == "ok":
            origin = origins.get(kernel) or f"the {record.path} path"
            checks.append(Check(name, True, f"{origin}; right on a small case"))
        else:
            checks.append(Check(name, False, f"{record.status}: {record.reason}"))
    return checks


def _profiler(environment: Environment, records: dict[str, Record]) -> Check:
    """Only a real profile shows whether this user may read the GPU's counters."""
    if ncu.find_ncu() is None:
        return Check("ncu", False, "not found", ncu.NOT_FOUND)
    version = environment.versions.get("ncu", "of unknown version")
    [profile] = profile_records(_SUITE, [records["sdpa"]], environment, None)
    if profile.status == "ok":
        return Check("ncu", True, f"{version}; may read the GPU's counters")
    return Check("ncu", False, f"{version}; cannot profile", profile.reason)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
