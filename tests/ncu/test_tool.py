import json
import os
import sys
import time
from pathlib import Path

import pytest

from fabench.ncu import NcuError, find_ncu, ncu_version, profile_ranges, read_report, summarise, tool

HEADER = (
    '"ID","Process ID","thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg",'
    '"Id:Domain:Start/Stop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg","Kernel Name","dram__bytes.sum"\n'
    '"","","","","","byte"\n'
)
FAKE = """#!{python}
import json, os, pathlib, subprocess, sys, time
here, args = pathlib.Path(__file__).parent, sys.argv[1:]
script = json.loads((here / "script.json").read_text())
if "--version" in args or "--import" in args:
    sys.exit(print("Version 2025.3.1.0 (build 1)" if "--version" in args else script["report"]))
(here / "call.json").write_text(json.dumps(dict(args=args, locale=os.environ["LC_ALL"])))
pathlib.Path(args[args.index("--log-file") + 1]).write_text(script["log"])
print(script["output"], flush=True)
if script["hang"]:
    pathlib.Path(args[args.index("--export") + 1]).write_text("")
    (here / "pid").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid))
    time.sleep(60)
"""


def table(*ranges):
    cell = "0:<default domain>:{}:none:none:none:none:none:none"
    return HEADER + "".join(f'"{n}","9","","{cell.format(name)}","k{n}","100"\n' for n, name in enumerate(ranges))


@pytest.fixture
def no_ncu(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(tool, "INSTALL_FOLDERS", ())


@pytest.fixture
def fake_ncu(no_ncu, tmp_path):
    def install(log="", output="", report="", hang=False, folder=tmp_path / "bin"):
        folder.mkdir(parents=True)
        (folder / "script.json").write_text(json.dumps(dict(log=log, output=output, report=report, hang=hang)))
        (folder / "ncu").write_text(FAKE.format(python=sys.executable))
        (folder / "ncu").chmod(0o755)
        return folder

    return install


def test_launches_go_to_their_start_end_range(fake_ncu):
    folder = fake_ncu(table("case_1", "case_10", "case_1"))
    profile = profile_ranges(["program", "a b"], ["case_1", "case_10"], timeout_s=30, capability="10.3")
    kernels = {name: [launch.kernel for launch in launches] for name, launches in profile.launches.items()}
    assert kernels == {"case_1": ["k0", "k2"], "case_10": ["k1"]}
    assert profile.problem is None

    call = json.loads((folder / "call.json").read_text())
    words = " ".join(call["args"])
    assert "--clock-control none" in words
    assert "--cache-control all" in words and "l1tex__data_pipe_tc_wavefronts_mem_shared.sum," in words
    # A trailing slash would select push/pop ranges, which miss the kernels of other threads.
    assert "--nvtx-include case_1 --nvtx-include case_10 " in words
    assert call["args"][-2:] == ["program", "a b"]
    assert call["locale"] == "C"


def test_a_program_that_dies_keeps_its_earlier_ranges(fake_ncu):
    fake_ncu("==ERROR== The application returned an error code (1).\n" + table("a"), output="MemoryError: boom")
    profile = profile_ranges(["program"], ["a", "b"], timeout_s=30)
    assert list(profile.launches) == ["a"]
    assert "exit code 1" in profile.problem
    assert "MemoryError: boom" in profile.problem


def test_a_range_without_launches_is_named(fake_ncu):
    fake_ncu(table("a"))
    assert "range b" in profile_ranges(["program"], ["a", "b"], timeout_s=30).problem


def test_a_program_that_hangs_is_killed_and_its_report_read(fake_ncu):
    folder = fake_ncu(report=table("a"), hang=True)
    profile = profile_ranges(["program"], ["a", "b"], timeout_s=3)
    assert list(profile.launches) == ["a"]
    assert "was stopped" in profile.problem
    status = Path("/proc", (folder / "pid").read_text(), "status")
    time.sleep(0.2)
    assert not status.exists() or "zombie" in status.read_text()


def test_refused_counters_name_the_remedy(fake_ncu):
    fake_ncu("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission\n")
    with pytest.raises(NcuError, match="NVreg_RestrictProfilingToAdminUsers"):
        profile_ranges(["program"], ["a"], timeout_s=30)


def test_without_ncu_the_error_says_how_to_get_it(no_ncu, tmp_path):
    assert find_ncu() is None
    with pytest.raises(NcuError, match=r"not found.*Install it"):
        profile_ranges(["program"], ["a"], timeout_s=30)
    (tmp_path / "x.ncu-rep").write_bytes(b"NVR\0")
    with pytest.raises(NcuError, match=r"x\.ncu-rep.*not found"):
        read_report(tmp_path / "x.ncu-rep")


def test_ncu_is_found_under_cuda_home_then_in_the_newest_install(fake_ncu, tmp_path, monkeypatch):
    folders = [fake_ncu(folder=tmp_path / name) for name in ("nsight/2025.9", "nsight/2025.10", "cuda/bin")]
    monkeypatch.setattr(tool, "INSTALL_FOLDERS", (f"{tmp_path}/nsight/*",))
    assert find_ncu() == folders[1] / "ncu"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    assert find_ncu() == folders[2] / "ncu"
    assert ncu_version(find_ncu()) == "2025.3.1.0"


def test_a_binary_report_is_imported_whatever_its_name(fake_ncu, tmp_path):
    fake_ncu(report=table("a", "b"))
    (tmp_path / "profile").write_bytes(b"NVR\0\x01")
    assert summarise(read_report(tmp_path / "profile").launches).dram_bytes == 200


def test_a_missing_file_is_a_message(tmp_path):
    with pytest.raises(NcuError, match=r"cannot read .*No such file"):
        read_report(tmp_path / "absent.csv")


COPIES = """
import nvtx, torch
x = torch.ones(2**26, device="cuda")
for name, calls in (("once", 1), ("twice", 2)):
    handle = nvtx.start_range(name)
    for _ in range(calls):
        x * 2
    torch.cuda.synchronize()
    nvtx.end_range(handle)
"""


@pytest.mark.gpu
@pytest.mark.skipif(find_ncu() is None, reason="needs Nsight Compute")
def test_real_ncu_counts_the_bytes_of_each_range():
    profile = profile_ranges([sys.executable, "-c", COPIES], ["once", "twice"], timeout_s=120, env=os.environ)
    once, twice = (summarise(profile.launches[name]) for name in ("once", "twice"))
    assert (once.launches, twice.launches) == (1, 2)
    assert once.dram_bytes == pytest.approx(2 * 2**28, rel=0.15)
    assert None not in (once.l2_bytes, once.sram_pct, once.sram_bandwidth_pct, once.tensor_pct)
