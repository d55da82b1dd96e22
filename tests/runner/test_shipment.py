import os
import shutil
import sys
from pathlib import Path

import pytest

from fabench.errors import MachineError
from fabench.runner.executors.shipment import Shipment
from fabench.runner.sources import code_sources, input_sources
from fabench.suite import load_suite

FILES = {
    "suites/my kernel.py": "import helper, elsewhere_pkg.inner\nSOURCE = 'csrc/k.cu'",
    "suites/helper.py": "",
    "suites/csrc/k.cu": '#include "k.cuh"',
    "suites/csrc/k.cuh": "",
    "suites/qkv.safetensors": "tensors",
    "above.py": "# above",
    "absolute.py": "# absolute",
    "plan.py": "# plan",
    "suites/masks.py": "# masks",
    "here/flag.py": "# flag",
    "here/table.json": "{}",
    "lib/elsewhere_pkg/__init__.py": "",
    "lib/elsewhere_pkg/inner.py": "",
}
SUITE = """
baseline: sdpa
kernels:
  a: {call: "my kernel.py:f", prepare: "../above.py:f"}
  b: {call: "ROOT/absolute.py:f", plan: "ROOT/plan.py:f"}
workloads: [{seq_len: 8, mask: "masks.py:f", inputs: {file: qkv.safetensors}, kernels: [a, b]}]
"""


@pytest.fixture
def shipment(tmp_path, monkeypatch):
    root = tmp_path / "driver"
    for name, text in (FILES | {"suites/s.yaml": SUITE.replace("ROOT", str(root)), "suites/private.txt": ""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.chdir(root / "here")
    monkeypatch.syspath_prepend(root / "lib")
    monkeypatch.setattr(os, "environ", os.environ | {"FUSED_MQA_TUNING": "table.json"})
    return Shipment.pack(load_suite("../suites/s.yaml", kernels=["c=flag.py:f"]))


def test_a_machine_without_the_files_gets_them_and_no_others(shipment, tmp_path):
    assert {str(path.relative_to(tmp_path / "driver")) for path in shipment.files} == set(FILES)
    os.chdir(tmp_path)
    shutil.rmtree(tmp_path / "driver")
    suite = shipment.unpack(tmp_path / "node")
    assert code_sources(suite) | input_sources(suite) == shipment.sources
    assert len(shipment.sources) == len(FILES)  # without the header, and with fused_mqa
    assert os.environ["PYTHONPATH"].startswith(sys.path[0]) and Path(sys.path[0]).is_relative_to(tmp_path / "node")


def test_a_machine_that_has_the_files_uses_them_in_place(shipment, tmp_path):
    assert shipment.unpack(tmp_path / "node").resolve("private.txt").is_file()
    assert not (tmp_path / "node").exists()


def test_a_machine_that_does_not_see_a_built_kernel_is_refused(shipment, tmp_path):
    (tmp_path / "driver/suites/s.yaml").write_text(SUITE.replace("prepare:", "build: make, prepare:"))
    built = Shipment.pack(load_suite("../suites/s.yaml"))
    assert built.unpack(tmp_path / "node").folder == tmp_path / "driver/suites"
    (tmp_path / "driver/suites/csrc/k.cuh").unlink()
    with pytest.raises(MachineError, match="a is built where the sweep starts"):
        built.unpack(tmp_path / "node")


def test_a_machine_with_other_kernels_is_refused_by_name(shipment):
    shipment.check(shipment.sources, "node")
    with pytest.raises(MachineError, match="node lacks fused_mqa, or has another version"):
        shipment.check(shipment.sources | {"fused_mqa": "other"}, "node")
