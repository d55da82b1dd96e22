import re
from pathlib import Path

import pytest
import torch

from fabench.check.accuracy import TOLERANCES
from fabench.suite import METRICS, load_suite
from tests.runner.in_process import measure

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "own-kernel.yaml"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_the_worked_example_is_right_and_declines_what_it_says():
    suite = load_suite(str(EXAMPLE))
    for case in suite.cases:
        record = measure(suite, case)["mine"]
        assert (record.status, record.preparation) == ("ok", "excluded")
        assert record.rel_error < suite.workloads[0].gates[0].max
    assert measure(suite, suite.cases[0].model_copy(update={"q_len": 10}))["mine"].status == "unsupported"


def test_the_page_shows_the_example_as_it_is():
    assert EXAMPLE.read_text() in (DOCS / "own-kernel.md").read_text()


def test_the_manual_defines_every_figure_and_states_the_tolerances():
    page = "".join((DOCS / f"{name}.md").read_text() for name in ("metrics", "models", "checking"))
    assert [metric for metric in METRICS if f"`{metric}`" not in page] == []
    stated = re.findall(r"^\| (fp16|bf16|fp8|qk8|int8|k8v4|int4) \| ([\d.]+) \|", page, re.MULTILINE)
    assert {precision: float(value) for precision, value in stated} == TOLERANCES
