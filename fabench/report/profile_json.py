"""`fabench profile --json`."""

import json
from dataclasses import asdict
from typing import Any

from fabench.results import Record, Run
from fabench.verdict.diagnosis import diagnose
from fabench.verdict.profiled_call import calls_of


def profile_json(run: Run) -> str:
    calls = calls_of(run)
    diagnoses = {(call.record.case_id, call.record.kernel): asdict(diagnose(call)) for call in calls}
    objects = [_call(run, each) | {"diagnosis": diagnoses.get((each.case_id, each.kernel))} for each in run.records]
    return json.dumps({"folder": str(run.folder), "gpu": run.environment.gpu, "calls": objects}, indent=2)


def _call(run: Run, record: Record) -> dict[str, Any]:
    keys = ("case_id", "kernel", "baseline", "status", "reason", "latency_us", "speedup", "effective_pct", "tflops")
    fields = {key: getattr(record, key) for key in keys}
    profile = run.launch_profiles.get((record.case_id, record.kernel))
    if profile is None:
        return fields | {"profile_reason": None, "timeline": None, "report": None, "launches": []}
    launches = [
        each.model_dump() | {"share_pct": profile.share_pct(each), "last_wave_waste_pct": each.last_wave_waste_pct}
        for each in profile.launches
    ]
    files = {"timeline": profile.timeline, "report": profile.report}
    return fields | {"profile_reason": profile.reason, **files, "launches": launches}
