"""Reading a run folder, also one whose sweep was killed or is still going."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import ValidationError

from fabench.errors import RunFolderError
from fabench.results.codec import TooDeep, decode_info, decode_line, parse_json
from fabench.results.info import FORMAT_VERSION, RunInfo
from fabench.results.launches import LaunchProfile
from fabench.results.record import Profile, Record
from fabench.results.run import Run

INFO_FILE = "run.json"
RESULTS_FILE = "results.jsonl"
MAX_INFO_BYTES = 128 * 2**20
MAX_RESULTS_BYTES = 2 * 2**30
MAX_LINE_BYTES = 16 * 2**20


class Lines(NamedTuple):
    records: list[Record]
    profiles: list[Profile | LaunchProfile]
    whole_bytes: int  # where the last whole case or profile ends


def read_run(folder: Path | str) -> Run:
    folder = Path(folder)
    if folder.name in (INFO_FILE, RESULTS_FILE) and folder.is_file():
        folder = folder.parent
    info = read_info(folder)
    lines = read_lines(folder, info)
    return Run(info, lines.records, lines.profiles, folder)


def read_info(folder: Path) -> RunInfo:
    path = folder / INFO_FILE
    if not os.path.isfile(path):
        cause = f"it has no {INFO_FILE}" if os.path.isdir(folder) else "there is no such folder, or no permission"
        raise RunFolderError(f"{folder} is not a run: {cause}")
    try:
        with _opened(path, MAX_INFO_BYTES) as file:
            stored = parse_json(file.read())
        if (version := stored["format_version"]) != FORMAT_VERSION:
            raise RunFolderError(
                f"{path} has format version {version}, and this fabench reads version {FORMAT_VERSION}; upgrade fabench"
            )
        return decode_info(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise RunFolderError(f"{path} is damaged: {_cause(error)}") from None


def read_lines(folder: Path, info: RunInfo) -> Lines:
    """A case is written in one piece, so a torn last line takes the other records of its case with it."""
    path = folder / RESULTS_FILE
    cases = {case.case_id: case for case in info.suite.cases}
    kernel_counts = {workload.name: len(workload.kernels) for workload in info.suite.workloads}
    records: list[Record] = []
    profiles: list[Profile | LaunchProfile] = []
    open_case: list[Record] = []
    position = whole_bytes = 0
    for number, line in enumerate(_lines(path), start=1):
        if len(line) > MAX_LINE_BYTES:
            raise RunFolderError(f"{path}:{number}: a line may be at most {MAX_LINE_BYTES >> 20} MiB")
        position += len(line)
        try:
            item = decode_line(line, cases) if line.strip() else None
        except ValueError as error:
            if not (line.endswith(b"\n") or isinstance(error, TooDeep)):
                break
            raise RunFolderError(f"{path}:{number}: this line is damaged: {_cause(error)}") from None
        if isinstance(item, Profile | LaunchProfile):
            profiles.append(item)
        if open_case and item is not None and not (isinstance(item, Record) and item.case_id == open_case[0].case_id):
            records += open_case
            open_case, whole_bytes = [], position - len(line)
        if isinstance(item, Record):
            open_case.append(item)
            if len(open_case) == kernel_counts[item.case.workload]:
                records += open_case
                open_case = []
        if not open_case:
            whole_bytes = position
    return Lines(records, profiles, whole_bytes)


def _lines(path: Path) -> Iterator[bytes]:
    """One that is too long is cut just past the limit."""
    with _opened(path, MAX_RESULTS_BYTES) as file:
        while line := file.readline(MAX_LINE_BYTES + 1):
            yield from line.splitlines(keepends=True) if len(line) <= MAX_LINE_BYTES else [line]


@contextmanager
def _opened(path: Path, limit: int) -> Iterator[BinaryIO]:
    try:
        if path.stat().st_size > limit:
            raise RunFolderError(f"{path} is too large: it may be at most {limit >> 20:,} MiB")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error.strerror}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)
