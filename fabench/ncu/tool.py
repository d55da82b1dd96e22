"""Find Nsight Compute and run it."""

import codecs
import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import BinaryIO

from fabench.ncu.causes import NOT_FOUND, NcuError, diagnose
from fabench.ncu.counters import metrics_of
from fabench.ncu.launch import Launch, Report
from fabench.ncu.parse import parse_report

INSTALL_FOLDERS = (
    "/usr/local/cuda/bin",
    "/usr/local/cuda-*/bin",
    "/opt/nvidia/nsight-compute/*",
    "/usr/local/NVIDIA-Nsight-Compute*",
    "/opt/cuda/bin",
)
# A config.ncu-cfg in the user's home could add filters or sections.
_NO_CONFIG = ("--config-file", "off")
_RAW_CSV = ("--csv", "--page", "raw", "--print-units", "base")
_REPORT_MAGIC = b"NVR\0"
_IMPORT_S = 600.0
MAX_TEXT_BYTES = 512 * 2**20


@dataclass(frozen=True)
class RangeProfile:
    """The launches of each NVTX range that had any, why the others are absent, and what the program printed."""

    launches: dict[str, list[Launch]]
    problem: str | None
    output: str


def find_ncu() -> Path | None:
    """ncu on PATH, else under CUDA_HOME, else the newest in the usual install folders."""
    folders = [os.path.join(os.environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    for pattern in INSTALL_FOLDERS:
        folders += sorted(glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", path)], reverse=True)
    found = shutil.which("ncu") or shutil.which("ncu", path=os.pathsep.join(folders))
    return Path(found) if found else None


def ncu_version(ncu: Path) -> str | None:
    try:
        banner = subprocess.run([ncu, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"Version (\d[\d.]*)", banner)
    return found[1] if found else None


def profile_ranges(
    command: Sequence[str],
    ranges: Sequence[str],
    *,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    flush_caches: bool = True,
    capability: str = "9.0",
    collect: Sequence[str] = (),
    report: Path | None = None,
    import_s: float = _IMPORT_S,
) -> RangeProfile:
    """Run a program under ncu, and profile the kernels that it launches inside these NVTX start/end ranges.

    Push/pop ranges are not matched: they belong to one thread, and miss what autograd's thread launches.
    If the program dies or hangs, the launches before that are kept. NcuError means that there are none.
    `collect` are ncu's flags in place of a sweep's few metrics, and `report` is a new file for it to keep.
    """
    if not ranges or not all(re.fullmatch(r"\w+", name, re.ASCII) for name in ranges):
        raise ValueError(f"ranges must be named with letters, digits and underscores, got {list(ranges)}")
    with tempfile.TemporaryDirectory(prefix="fabench-ncu-") as scratch:
        log, printed = Path(scratch, "log.csv"), Path(scratch, "output.txt")
        report = report or Path(scratch, "profile.ncu-rep")
        arguments = [
            *(*_NO_CONFIG, "--clock-control", "none", "--cache-control", "all" if flush_caches else "none"),
            *("--target-processes", "all", *(collect or ("--metrics", ",".join(metrics_of(capability)))), "--nvtx"),
            *(word for name in ranges for word in ("--nvtx-include", name)),
            *(*_RAW_CSV, "--log-file", _literal(log), "--export", _literal(report), *command),
        ]
        finished = _run(arguments, printed, timeout_s, env)
        output = _read_text(printed)
        text = _read_text(log) if log.exists() else ""
        problem = diagnose(text + output)
        if not finished:
            problem = f"Profiling took over {timeout_s:g} s and was stopped. Raise timeout_s, or profile fewer cases."
        if '"Kernel Name"' not in text and report.exists():
            # ncu prints its table last, so one that was stopped leaves only its report.
            with contextlib.suppress(NcuError):
                text = _import(report, _RAW_CSV, import_s)
        if problem and (last_words := _last_words(output)):
            problem += f" Its last words: {last_words}"
        try:
            launches = parse_report(text).launches
        except NcuError as error:
            raise NcuError(problem or f"Nsight Compute gave no result: {_last_words(output) or error}") from None

    by_range: dict[str, list[Launch]] = {}
    for launch in launches:
        for name in set(re.findall(r"\w+", launch.nvtx)).intersection(ranges):
            by_range.setdefault(name, []).append(launch)
    if not problem and (absent := [name for name in ranges if name not in by_range]):
        problem = f"No kernel was launched inside the NVTX start/end range {', '.join(absent)}."
    return RangeProfile(by_range, problem, output)


def read_report(path: str | Path) -> Report:
    """Read a CSV file, a log or, with ncu's help, a .ncu-rep file."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_binary = file.peek().startswith(_REPORT_MAGIC) or path.suffix.lower() in (".ncu-rep", ".ncu-repz")
            return parse_report(_import(path, _RAW_CSV) if is_binary else _decode(_within_limit(file)))
    except OSError as error:
        raise NcuError(f"cannot read {path}: {error.strerror}") from None
    except NcuError as error:
        raise NcuError(f"{path}: {error}") from None


def source_page(report: Path, index: int, timeout_s: float = _IMPORT_S) -> str:
    """One launch's source lines, each with its instructions, as CSV."""
    page = ("--csv", "--page", "source", "--print-source", "cuda,sass", "--print-units", "base")
    return _import(report, (*page, "--launch-skip", str(index), "--launch-count", "1"), timeout_s)


def _literal(path: Path) -> str:
    """ncu expands macros such as %p in the names of the files that it writes."""
    return str(path).replace("%", "%%")


def _import(report: Path, page: Sequence[str], timeout_s: float = _IMPORT_S) -> str:
    # An import touches no GPU, and refuses --clock-control.
    with tempfile.TemporaryDirectory(prefix="fabench-ncu-") as scratch:
        printed = Path(scratch, "page.csv")
        if not _run([*_NO_CONFIG, "--import", str(report.absolute()), *page], printed, timeout_s):
            raise NcuError(f"Nsight Compute did not finish importing the report in {timeout_s:g} s.")
        with printed.open("rb") as file:
            return _decode(_within_limit(file))


def _run(arguments: list[str], output: Path, timeout_s: float, env: Mapping[str, str] | None = None) -> bool:
    """Run ncu in the C locale with its output sent to a file, and say whether it ended in time."""
    ncu = find_ncu()
    if ncu is None:
        raise NcuError(NOT_FOUND)
    with output.open("wb") as sink:
        try:
            process = subprocess.Popen(
                [ncu, *arguments],
                env={**(os.environ if env is None else env), "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise NcuError(f"cannot start {ncu}: {error.strerror}. Reinstall Nsight Compute.") from None
    try:
        process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.poll() is None:
            _kill_tree(process.pid)
            process.wait()
    return True


def _kill_tree(pid: int) -> None:
    """Kill a process and its descendants: a program left behind by ncu would hold on to the GPU."""
    children = []
    for listing in glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError):
            children += Path(listing).read_text().split()
    for child in children:
        _kill_tree(int(child))
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith("==")]
    return lines[-1][:300] if lines else ""


def _read_text(path: Path) -> str:
    return _decode(path.read_bytes())


def _within_limit(file: BinaryIO) -> bytes:
    """A file is refused by its size, and a pipe, which has none, when it gets there."""
    if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES or len(data := file.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise NcuError(
            f"Nsight Compute's text may be at most {MAX_TEXT_BYTES >> 20} MiB. Export fewer launches, with "
            "--launch-count or --kernel-name, or their averages, with --print-summary per-kernel."
        )
    return data


def _decode(data: bytes) -> str:
    # PowerShell redirects to UTF-16.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
