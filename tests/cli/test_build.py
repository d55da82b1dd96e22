"""`build:`, and native code under `fabench ab`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fabench.errors import FabenchError
from fabench.results import read_run
from fabench.revisions.build import installs_project, run_build
from tests.cli.repositories import KERNEL, commit, last_line, snapshot, suite, write

EXAMPLE = Path(__file__).parents[2] / "docs/examples/cpp-extension"
COMPILE = "cc -shared -fPIC -o libpace.so csrc/pace.c"
FILES = {
    "k.py": KERNEL,
    "csrc/pace.c": '#include "pace.h"\nint ms(void) { return MS; }\n',
    "csrc/pace.h": "#define MS 10\n",
    "pace.py": "import ctypes; MS = ctypes.CDLL('./libpace.so').ms()",
    ".gitignore": "*.so\nrun/\n__pycache__",
    "s.yaml": suite(f'call: "k.py:attend", build: {COMPILE}'),
}
SLOWER = {"csrc/pace.h": "#define MS 30\n"}
SWEEP = ("sweep", "s.yaml", "--device", "cpu", "--baseline", "mine", "--out", "run")

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.mark.long
def test_each_revision_is_built_in_its_own_checkout_also_one_from_before_the_key(ab):
    commit(FILES | {"s.yaml": suite()})
    write(FILES | SLOWER)
    os.utime("k.py", (0, 0))  # touched and unchanged, for which git would refresh its index
    before = snapshot()
    result = ab("s.yaml", "HEAD")
    assert (result.exit_code, "+200.0% time" in result.output) == (1, True), result.output
    assert snapshot() == before


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ("", 2, "csrc/pace.h changed, but neither revision built or compiled that"),
        (", build: cc -c csrc/pace.c", 2, "libpace.so and nothing that it had built"),
        (", build: none", 0, "NO REGRESSION"),
    ],
)
@pytest.mark.long
def test_one_binary_on_both_sides_passes_only_on_the_users_word(ab, fabench, tmp_path, keys, code, words):
    loader = FILES["pace.py"].replace("./", f"{tmp_path}/")
    commit(FILES | {"pace.py": loader, "s.yaml": suite(f'call: "k.py:attend"{keys}')})
    write(SLOWER)
    subprocess.run(COMPILE.replace("libpace.so", "../libpace.so"), shell=True, check=True)
    result = ab("s.yaml", "HEAD", "--out", "../out")
    assert (result.exit_code, words in last_line(result)) == (code, True), result.output
    assert fabench("compare", "../out/old", "../out/new").exit_code == code


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
@pytest.mark.long
def test_an_extension_that_compiles_on_import_reads_its_own_sources_into_its_own_cache(ab):
    loader = """
import ctypes, torch.utils.cpp_extension as extension
MS = ctypes.CDLL(extension.load("pace", sources=["csrc/pace.cpp"], is_python_module=False)).ms()
"""
    source = '#include "pace.h"\nextern "C" int ms() { return MS; }\n'
    commit(FILES | {"pace.py": loader, "csrc/pace.cpp": source, "s.yaml": suite()})
    write(SLOWER)
    result = ab("s.yaml", "HEAD")
    assert (result.exit_code, last_line(result)) == (1, "REGRESSED: 1 regression in 1 record"), result.output
    assert "+200.0% time" in result.output
    write({"csrc/pace.c": "// which nothing compiles"})
    assert "csrc/pace.c changed, but neither" in last_line(ab("s.yaml", "HEAD"))


@pytest.mark.parametrize("command", [("ab", "s.yaml", "HEAD"), SWEEP[:4], ("tune", "s.yaml", "--device", "cpu")])
def test_a_failed_build_exits_2_with_the_end_of_its_output(ab, fabench, command):
    script = 'build: "seq 1000\\necho no such header >&2\\nfalse\\necho went on"'
    commit(FILES | {"s.yaml": suite(f'call: "k.py:attend", args: {{extra: [1, 2]}}, {script}')})
    result = fabench(*command)
    assert result.exit_code == 2
    assert result.stderr.endswith("\n  999\n  1000\n  no such header\n") and "\n  900\n" not in result.stderr


@pytest.mark.long
def test_a_sweep_builds_in_the_root_and_resumes_by_the_sources_and_nothing_else_builds(ab, fabench):
    stamped = f"echo >> builds; {COMPILE} -Wl,--build-id=uuid"
    commit(FILES | {"bench/s.yaml": suite(f'call: "../k.py:attend", build: "{stamped}"')})
    sweep = ("sweep", "bench/s.yaml", *SWEEP[2:])
    assert fabench(*sweep, "--dry-run").exit_code == 0
    assert fabench(*sweep).exit_code == 0
    assert read_run("run").records[0].latency_us == 10e3
    assert [fabench(*each).exit_code for each in (("gate", "run"), ("compare", "run", "run"))] == [0, 0]
    assert Path("builds").read_text() == "\n"
    assert fabench(*sweep, "--resume").exit_code == 0
    write(SLOWER)
    result = fabench(*sweep, "--resume")
    assert (result.exit_code, "csrc/pace.h has changed" in result.output) == (2, True)


def test_a_typed_kernel_is_built_in_the_users_repository(ab, fabench):
    commit(FILES)
    result = fabench("sweep", "smoke", "--kernel", "mine=k.py:attend,build=pwd; false")
    assert (result.exit_code, result.stderr.split("\n  ")[-1]) == (2, f"{Path.cwd()}\n")


@pytest.mark.long
def test_a_pull_request_can_add_an_extension_with_its_build(ab):
    commit({"README": ""})
    commit(FILES)
    result = ab("s.yaml", "HEAD~")
    assert (result.exit_code, last_line(result).endswith("1 new")) == (0, True), result.output


@pytest.mark.parametrize(
    ("command", "installs"),
    [
        ("pip install .", True),
        ("make && python -m pip install --no-build-isolation -e .", True),
        ("uv pip install '.[cuda]'", True),
        ("python setup.py develop", True),
        ("pip install --no-deps --target . .", False),
        ("pip install ninja && python setup.py build_ext --inplace", False),
    ],
)
def test_a_build_that_would_install_a_revision_for_good_is_known(command, installs):
    assert installs_project(command) == installs


def test_ab_refuses_such_a_build_before_it_runs(ab):
    commit(FILES | {"s.yaml": suite('call: "k.py:attend", build: "exit 7; pip install -e ."')})
    result = ab("s.yaml", "HEAD")
    assert (result.exit_code, "would install each revision over the last" in result.output) == (2, True)


def test_a_binary_that_pip_left_in_place_must_be_newer_than_the_sources(tmp_path):
    write({"attend.cpp": "", "package/attend.so": ""}, tmp_path)
    command = "echo 'WARNING: Target directory package already exists. Specify --upgrade to force replacement.'"
    os.utime(tmp_path / "attend.cpp", (1, 1))
    run_build(command, tmp_path, "it")
    os.utime(tmp_path / "package/attend.so", (0, 0))
    with pytest.raises(FabenchError, match="left the outdated package in place"):
        run_build(command, tmp_path, "it")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.long
def test_the_example_is_right_and_a_slip_in_its_source_is_found(ab):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    commit({})
    source = Path("csrc/attention.cpp")
    source.write_text(source.read_text().replace("kv_len - q_len + 1", "kv_len - q_len + 2"))
    result = ab("bench.yaml", "HEAD", "--only", "=128", "--out", "../out")
    assert result.exit_code == 1, result.output
    assert [[each.status for each in read_run(f"../out/{side}").records] for side in ("old", "new")] == [
        ["ok"],
        ["wrong"],
    ]
