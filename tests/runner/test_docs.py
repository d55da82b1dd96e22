import re
import runpy
from pathlib import Path

import pytest
import torch

from fabench.catalogue.precisions import PRECISIONS
from fabench.suite import METRICS, load_suite
from fabench.testing import assert_right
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
    stated = re.findall(r"^\| (fp16|bf16|fp8|qk8|int8|k8v4|int4) \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    assert {name: (float(least), float(most)) for name, least, most in stated} == {
        name: pytest.approx((4 * each.eps, each.ceiling), rel=0.02) for name, each in PRECISIONS.items()
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_the_paged_example_is_right_and_has_a_plan():
    record = measure(load_suite(str(DOCS / "examples/paged-decode/suite.yaml")))["mine"]
    assert (record.status, record.preparation, record.plan_us > 0) == ("ok", "excluded", True)


@pytest.mark.long
@pytest.mark.parametrize("only", [None] if torch.cuda.is_available() else ["huge-logits", "unused-slots", "empty-rows"])
def test_the_paged_example_passes_the_check(only):
    paged = runpy.run_path(str(DOCS / "examples/paged-decode/paged.py"))
    checkup = assert_right(paged["run"], "decode", plan=paged["plan"], prepare=paged["pack"], only=only)
    assert "pages of 16; it takes only 1 query" in checkup.forms[0]
