import json

import pytest
from click.testing import CliRunner

from fabench.cli import main
from tests.profile.stored_gpu import CALLS, PLANTED, StoredGpu


@pytest.fixture
def gpu(monkeypatch):
    return StoredGpu(monkeypatch)


@pytest.fixture
def run_fabench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


@pytest.fixture
def profiled(gpu, run_fabench):
    """The JSON of `fabench profile` on the planted faults or another suite, by each kernel's fault."""

    def run(*flags, suite=PLANTED / "suite.yaml"):
        result = run_fabench("profile", suite, "--json", "--out", "out", *flags)
        assert result.exit_code == 0, result.output
        return {call["kernel"].removeprefix("mine fault="): call for call in json.loads(result.stdout)["calls"]}

    return run


@pytest.fixture
def suite_of(tmp_path):
    """Writes a suite with the case of a stored call. Its kernels are stored calls too, or a peer as the baseline."""

    def write(*names, baseline=None, gates=(), folder=tmp_path):
        (folder / "decode.py").write_bytes((PLANTED / "decode.py").read_bytes())
        kernels = {name: {"call": "decode.py:attend", "args": {"fault": name}} for name in names}
        case = CALLS[names[0]]["case"]
        workload = {"name": case["op"], **case, "kernels": names, "gates": gates}
        (folder / "s.yaml").write_text(
            json.dumps({"baseline": baseline or names[0], "kernels": kernels, "workloads": [workload]})
        )
        return folder / "s.yaml"

    return write
