"""A GPU and an ncu that answer from the stored profiles. Time passes only as they say."""

import json
import pickle
from pathlib import Path
from types import SimpleNamespace

from fabench.inputs.work import work_of
from fabench.ncu import tool
from fabench.results import Environment, Record
from fabench.runner import DeviceRunner, launch_profiling, protocol, sweep

STORED = Path(__file__).with_name("stored")
CALLS = json.loads((STORED / "calls.json").read_text())
PLANTED = Path(__file__).parents[2] / "docs" / "examples" / "planted-faults"
FAULTS = ("spills", "bank-conflicts", "uncoalesced", "few-programs", "rereads", "many-launches")
H100 = Environment(device="cuda", gpu="H100", capability="9.0", sm_count=132, l2_mib=50, peak_hbm_gbps=3352.32)
NO_PERMISSION = (
    "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"
)


def timeline(name):
    local_bytes = {tuple(key): size for key, size in CALLS[name]["local_bytes"]}
    return protocol.Timeline((STORED / f"{name}.trace.json").read_bytes(), CALLS[name]["calls"], local_bytes)


def stored_name(suite, case, kernel):
    """A kernel's `fault` names its profile, and so does a peer's name with its workload's."""
    return suite.kernel(kernel).args.get("fault", f"{case.workload}-{kernel}")


class StoredGpu:
    def __init__(self, monkeypatch):
        self.now, self.case_s, self.ncu_s = 0, 1000, 8
        self.refusal = None  # what ncu says in place of profiling
        self.untraceable = set()
        self.ncu_runs = []  # the arguments, the stored names and the revision of each
        self._reported = {}
        for module in (sweep, launch_profiling):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(DeviceRunner, "_start", lambda _, suite, *args, **keys: StoredWorker(self, suite))
        monkeypatch.setattr(DeviceRunner, "compile", lambda *_: None)
        monkeypatch.setattr(DeviceRunner, "measure", lambda runner, case, *_, **__: self._measure(runner._suite, case))
        monkeypatch.setattr(tool, "_run", self._ncu)

    def _measure(self, suite, case):
        self.now += self.case_s
        workload, records = suite.workload(case.workload), []
        for kernel in workload.kernels:
            call = CALLS[stored_name(suite, case, kernel)]
            figures = {"samples_us": [call["latency_us"]] * 9, "timing": call["timing"], "rel_error": 4e-4}
            figures["effective_gbps"] = work_of(case).moved_bytes / call["latency_us"] / 1e3
            records.append(Record(case=case, kernel=kernel, baseline=workload.baseline, status="ok", **figures))
        return records

    def _ncu(self, arguments, output, timeout_s, env=None):
        def after(flag):
            return arguments[arguments.index(flag) + 1]

        if "--import" in arguments:
            page = STORED / f"{self._reported[int(after('--launch-skip'))]}.source.csv"
            output.write_bytes((page if page.exists() else STORED / "prefill-cudnn.source.csv").read_bytes())
            return True
        opening, jobs = pickle.loads(Path(arguments[-1]).read_bytes())
        names = [stored_name(opening.suite, job.record.case, job.record.kernel) for job in jobs]
        self.ncu_runs.append((arguments, names, opening.revision))
        self.now += min(self.ncu_s, timeout_s)
        if self.refusal or self.ncu_s > timeout_s:
            output.write_text(self.refusal or "")
            return bool(self.refusal)
        header, units, *rows = (STORED / "counters.csv").read_text().splitlines()
        found = [
            (name, row.replace(mark, f">:{job.name}:"))
            for job, name in zip(jobs, names, strict=True)
            for row in rows
            if (mark := f">:{name.replace('-', '_')}:") in row
        ]
        self._reported = [name for name, _ in found]
        Path(after("--log-file")).write_text("\n".join([header, units, *(row for _, row in found)]))
        Path(after("--export")).write_bytes(b"NVR\0")
        output.write_text("".join(map(protocol.finished_mark, jobs)))
        return True


class StoredWorker:
    usable = True

    def __init__(self, gpu, suite):
        self._gpu, self._suite = gpu, suite

    def ask(self, request, notify=None):
        match request:
            case protocol.Describe():
                return H100
            case protocol.Trace(record):
                name = stored_name(self._suite, record.case, record.kernel)
                return protocol.Problem("KeyError") if name in self._gpu.untraceable else timeline(name)

    def close(self):
        pass

    kill = close
