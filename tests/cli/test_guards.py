"""Ways in which a run could pass without having measured what it claims."""

import os
from pathlib import Path

import pytest

from fabench.results import RunWriter, read_run
from fabench.runner.sources import code_sources, input_sources
from fabench.suite import parse_suite
from tests.cli.repositories import write

KERNEL = "from fused_mqa.reference import attention as attend\ndef later():\n    import helper\n"
SUITE = "workloads: [{name: w, seq_len: [8, 16], heads: 2, head_dim: 16, kernels: sdpa}]"
SWEEP = ("sweep", "suites/s.yaml", "--device", "cpu", "--kernel")


@pytest.fixture
def files(fabench):
    Path("suites").mkdir()
    for name, text in {"k.py": KERNEL, "helper.py": "TILE = 1", "suites/s.yaml": SUITE}.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "words",
    [
        *("check sdpa --only", "check sdpa --mask", "check sdpa --score", "sweep s.yaml --only"),
        *("sweep s.yaml --against", "gate run --suite", "model ./m --text", "model ./m --trace", "advise ./m --trace"),
    ],
)
def test_a_second_value_does_not_silently_replace_what_was_to_be_judged(fabench, words):
    *command, flag = words.split()
    result = fabench(*command, flag, "first", flag, "second")
    assert result.exit_code == 2
    assert f"'{flag}': takes one value, but got first and second" in result.output


def test_a_misspelt_function_is_an_error_that_names_it(fabench, files):
    result = fabench(*SWEEP, "mine=k.py:atend", "--out", "run")
    assert result.exit_code == 2
    assert "unknown function 'atend'; did you mean 'attend'" in result.output
    assert not Path("run").exists()


def test_a_misspelt_mask_is_an_error_that_names_it(fabench, files):
    write(
        {
            "suites/m.py": "def tree(b, h, q, kv): ...",
            "suites/s.yaml": SUITE.replace("heads", "mask: 'm.py:tre', heads"),
        }
    )
    result = fabench(*SWEEP, "reference", "--out", "run")
    assert (result.exit_code, "did you mean 'tree'" in result.output, Path("run").exists()) == (2, True, False)


@pytest.mark.long
def test_an_edited_kernel_is_neither_resumed_nor_merged(fabench, files):
    sweep = (*SWEEP, "mine=k.py:attend", "--shard")
    assert fabench(*sweep, "1/2", "--out", "first").exit_code == 0
    assert [record.status for record in read_run("first").records] == ["ok", "ok"]
    Path("helper.py").write_text("TILE = 2")
    assert fabench(*sweep, "2/2", "--out", "second").exit_code == 0
    for command in ((*sweep, "1/2", "--out", "first", "--resume"), ("merge", "first", "second", "--out", "whole")):
        result = fabench(*command)
        assert (result.exit_code, "helper.py has changed" in result.output) == (2, True)


def test_the_sources_are_the_files_that_a_kernel_imports_builds_or_reads(tmp_path):
    texts = {
        "k.py": "import torch, pkg.inner\nload('csrc/attend.cu')",
        "pkg/__init__.py": "from . import sibling",
        **dict.fromkeys(["pkg/inner.py", "pkg/sibling.py", "pkg/unused.py", "csrc/attend.cu", "qkv.bin"], ""),
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    text = "kernels: {a: {call: 'k.py:f'}}\nworkloads: [{seq_len: 8, inputs: {file: qkv.bin}, kernels: a}]"
    suite = parse_suite(text, tmp_path / "s.yaml")
    assert {*code_sources(suite), *input_sources(suite)} == {*texts, "fused_mqa"} - {"pkg/unused.py"}


def test_the_sources_hold_every_function_that_a_suite_names(tmp_path):
    names = ["call", "plan", "prepare", "mask", "score"]
    write({f"{name}.py": "" for name in names}, tmp_path)
    own, of_case = (", ".join(f"{name}: '{name}.py:f'" for name in part) for part in (names[:3], names[3:]))
    text = f"kernels: {{a: {{{own}}}}}\nworkloads: [{{seq_len: 8, {of_case}, kernels: a}}]"
    assert set(code_sources(parse_suite(text, tmp_path / "s.yaml"))) == {*(f"{name}.py" for name in names), "fused_mqa"}


@pytest.mark.long
def test_resume_goes_by_the_files_that_the_worker_loaded_however_it_found_them(fabench, files):
    kernel = """
import importlib, pathlib, runpy, sys, time
from fused_mqa.reference import attention
sys.path.insert(0, "lib")
pathlib.Path("generated.py").write_text(f"STAMP = {time.time()}")
runpy.run_path("generated.py")
def attend(q, k, v, causal):
    importlib.import_module("tiles" if q.shape[1] == 8 else "long_tiles")
    return attention(q, k, v, causal=causal)
"""
    write({"k.py": kernel, "lib/tiles.py": "", "lib/long_tiles.py": "", "lib/unused.py": ""})
    sweep = (*SWEEP, "mine=k.py:attend", "--out", "run", "--resume")
    assert fabench(*sweep).exit_code == 0
    loaded = {name for name in read_run("run").info.loaded if not name.endswith(".dist-info")}
    assert loaded == {"k.py", "lib/tiles.py", "lib/long_tiles.py"}
    write({"lib/unused.py": "TILE = 2"})
    assert fabench(*sweep).exit_code == 0
    write({"lib/long_tiles.py": "TILE = 2"})
    result = fabench(*sweep)
    assert (result.exit_code, "lib/long_tiles.py has changed" in result.output) == (2, True)


@pytest.mark.long
def test_resume_refuses_another_version_of_a_package_that_the_kernel_imports(fabench, files, monkeypatch):
    site = Path("site-packages").resolve()
    for name in ("tiles", "unused"):
        write({f"{name}.py": "", f"{name}-1.0.dist-info/RECORD": f"{name}.py,,"}, site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    write({"k.py": f"import tiles\n{KERNEL}"})
    sweep = (*SWEEP, "mine=k.py:attend", "--out", "run", "--resume")
    assert fabench(*sweep).exit_code == 0
    (site / "unused-1.0.dist-info").rename(site / "unused-2.0.dist-info")
    assert fabench(*sweep).exit_code == 0
    (site / "tiles-1.0.dist-info").rename(site / "tiles-2.0.dist-info")
    result = fabench(*sweep)
    assert (result.exit_code, "site-packages/tiles.dist-info has changed" in result.output) == (2, True)


def test_shards_that_loaded_two_versions_of_a_file_are_not_merged(fabench, store):
    for shard, loaded in enumerate([{}, {"a.py": "1"}, {"a.py": "2"}], 1):
        info = read_run(folder := store(str(shard), shards=(shard,), shard_count=3)).info
        with RunWriter(folder, info, resume=True) as writer:
            writer.add_loaded(loaded)
    assert "a.py has changed" in fabench("merge", 1, 2, 3, "--out", "whole").output


def test_a_kernel_that_cannot_be_imported_is_no_pass(fabench, files):
    Path("k.py").write_text("import a_package_that_is_not_there")
    result = fabench(*SWEEP, "mine=k.py:attend", "--out", "run")
    assert result.exit_code == 2
    assert "a_package_that_is_not_there" in result.output.splitlines()[-1]


def test_strict_fails_a_skipped_gate(fabench, store):
    store("run", only="=4K")
    assert fabench("gate", "run").exit_code == 0
    result = fabench("gate", "run", "--strict")
    assert (result.exit_code, "--strict allows no skipped gate" in result.output) == (1, True)


@pytest.mark.parametrize("flags", [(), ("--strict",)])
def test_a_merge_that_lacks_a_shard_is_no_pass_until_it_is_merged_again(fabench, store, flags):
    first, second = (store(f"shard{k}", shards=(k,), shard_count=2) for k in (1, 2))
    for command in (("merge", first, "--out", "half"), ("gate", "half"), ("compare", first, "half")):
        result = fabench(*command, *flags)
        assert (result.exit_code, "the merge lacks 1 of 2 shards" in result.stdout.splitlines()[-1]) == (2, True)
    assert 'failures="0"' not in Path("half/junit.xml").read_text()
    assert fabench("merge", "half", second, "--out", "whole", *flags).exit_code == 0


def test_a_sweep_is_not_judged_against_a_run_of_another_pacing(fabench, store):
    result = fabench("sweep", "ci", "--against", store("old"))
    assert (result.exit_code, "pacing is sustained" in result.output) == (2, True)
