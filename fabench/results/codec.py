"""The stored format: run.json and the lines of results.jsonl, to and from their models."""

import json
import math
from collections.abc import Mapping
from typing import Any

from fabench.results.info import FORMAT_VERSION, RunInfo
from fabench.results.launches import LaunchProfile
from fabench.results.record import Profile, Record
from fabench.suite import Case

MAX_DEPTH = 64  # a kernel's `args` may take 32 levels
_DIGITS = 6  # far finer than any timer or error here

Line = Record | Profile | LaunchProfile
_KINDS = {Record: "record", Profile: "profile", LaunchProfile: "launches"}


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep")


def parse_json(data: bytes) -> Any:
    try:
        value = json.loads(data)
    except RecursionError:
        raise TooDeep from None
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, (dict, list))]):
            return value
    raise TooDeep


def encode_info(info: RunInfo) -> str:
    stored = info.model_dump(mode="json", exclude_defaults=True, exclude={"created": True, "suite": {"folder"}})
    for workload in stored["suite"]["workloads"]:
        for case in workload["cases"]:
            del case["workload"]
    return _indented({"format_version": FORMAT_VERSION, "created": info.created.isoformat(), **stored}) + "\n"


def decode_info(stored: dict[str, Any]) -> RunInfo:
    for workload in stored["suite"]["workloads"]:
        for case in workload["cases"]:
            case["workload"] = workload["name"]
    return RunInfo.model_validate(stored)


def encode_line(item: Line) -> bytes:
    kind = _KINDS[type(item)]
    fields = item.model_dump(exclude_defaults=True, exclude={"case"})
    line = {"type": kind, "case_id": item.case_id} | {name: _compact(value) for name, value in fields.items()}
    return json.dumps(line, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def decode_line(line: bytes, cases: Mapping[str, Case]) -> Line | None:
    """None for a kind of line that a later version added. Raises ValueError for a damaged one."""
    fields = parse_json(line)
    if not isinstance(fields, dict) or "type" not in fields:
        raise ValueError("it has no `type`")
    if fields["type"] not in _KINDS.values():
        return None
    case = cases.get(str(fields.get("case_id")))
    if case is None:
        raise ValueError(f"the run's suite has no case {fields.get('case_id')!r}")
    if fields["type"] == "profile":
        return Profile.model_validate(fields)
    if fields["type"] == "launches":
        return LaunchProfile.model_validate(fields)
    return Record.model_validate(fields | {"case": case})


def _compact(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_compact(item) for item in value]
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return str(value)  # JSON has no NaN, and null would read as "not measured"
    return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.{_DIGITS}g}")


def _indented(value: Any, indent: str = "") -> str:
    """JSON with one line for each item of a list, such as a case or a gate, that holds no list of objects itself."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        return (
            "{\n"
            + ",\n".join(f"{inner}{json.dumps(k)}: {_indented(v, inner)}" for k, v in value.items())
            + f"\n{indent}}}"
        )
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        items = (_indented(item, inner) if "cases" in item else json.dumps(item) for item in value)
        return "[\n" + ",\n".join(inner + item for item in items) + f"\n{indent}]"
    return json.dumps(value)
