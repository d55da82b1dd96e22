import json
import re

import pytest

from fabench.advisor.options import groups_for
from fabench.cli.advise import KERNELS
from fabench.results import read_run
from fabench.serving.configs import LayerShape
from fabench.suite import load_suite
from tests.advisor import made_up

TINY = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 50, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/config.json").write_text(json.dumps(TINY))
    (tmp_path / "wide.json").write_text(json.dumps(TINY | {"head_dim": 512}))
    (tmp_path / "a: #t.csv").write_text("no,yes\n3,2\n")


def test_dry_run_prints_a_suite_with_the_same_cases_wherever_it_is_saved(fabench, tmp_path):
    result = fabench(
        "advise", "my model", "--trace", "a: #t.csv", "--trace-columns", "no", "yes", "--tp", 2, "--dry-run"
    )
    (tmp_path / "my model/suite.yaml").write_text(result.stdout)
    planned = made_up.planned("my model", trace="a: #t.csv", trace_columns=("no", "yes"), tp=2)
    assert load_suite(tmp_path / "my model/suite.yaml").workloads == planned.workloads
    assert [(case.heads, case.requests) for case in planned.workloads[0].cases] == [
        (1, ((3, 3, 1),)),
        (1, ((1, 4, 1),)),
    ]
    assert not (tmp_path / "reports").exists()


def test_dry_run_loads_no_torch(fabench_process):
    result = fabench_process("advise", "llama3-8b", "--dry-run", python=("-X", "importtime"))
    assert "trace: mix" in result.stdout and not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)


def test_kernel_takes_every_kernel_that_can_be_advised():
    groups = [*groups_for([LayerShape(8, 2, 128)]), *groups_for([], is_sparse=True)]
    assert set(KERNELS) == {kernel for group in groups for kernel in group.kernels}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("gone.json", "gone.json: cannot read the config"),
        ("llama3-8b --trace gone.csv", "gone.csv: cannot read the trace"),
        ("llama3-8b --trace wide.json", "wide.json:1:"),
        ("llama3-8b --tp 3", "--tp 3: 32 heads cannot be divided among 3 GPUs"),
        ("llama3-8b --max-error 5", "0.05 or 5%"),
        ("llama3-8b --max-error 0", "0.05 or 5%"),
        ("llama3-8b --prefix-caching", "need --trace"),
        ("llama3-8b --trace t --trace-columns a a", "two different names"),
        ("llama3-8b --steps 5", "6<=x<=200"),
        ("wide.json --kernel fused-kv8", "--kernel fused-kv8 cannot serve the layers of wide.json"),
        ("llama3-8b --device cpu", "needs a CUDA GPU"),
    ],
)
def test_what_cannot_be_advised_exits_2_and_writes_nothing(fabench, tmp_path, args, message):
    result = fabench("advise", *args.split())
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "reports").exists()


def test_report_rebuilds_the_advice_without_the_config_or_the_trace(fabench, tmp_path):
    (tmp_path / "my model").rename(name := "<b>$(model)")
    made_up.store(tmp_path / "run", made_up.planned(name, steps=6, kernels=["vllm-fa3"]))
    (tmp_path / name / "config.json").unlink()
    result = fabench("report", "run")
    assert "- vllm serve '<b>$(model)' --attention-backend CUSTOM\n" in result.stdout
    page = (tmp_path / "run/report.html").read_text()
    assert "<b>$" not in page
    assert page.index("built-in mix (700 of 1K+256") < page.index("Recommended in 16 bits") < page.index("Results: fp8")


@pytest.mark.long
def test_a_tiny_model_runs_on_a_cpu_and_resumes_only_the_same_question(fabench, tmp_path):
    args = (
        "advise",
        "my model",
        "--trace",
        "a: #t.csv",
        "--trace-columns",
        "no",
        "yes",
        "--device",
        "cpu",
        "--out",
        "run",
    )
    result = fabench(*args)
    assert result.exit_code == 0, result.output
    table = re.findall(r"^(fused\S*) +(\w+) .* (\S+e-\d) ", result.stdout, re.MULTILINE)
    errors = {(kernel, cache): float(error) for kernel, cache, error in table}
    assert len(errors) == 7 and errors["fused", "bf16"] < errors["fused-kv8", "int8"] < 0.03 < errors["fused", "fp8"]
    assert "No recommendation" in result.stdout and read_run(tmp_path / "run").environment.matmul_tflops
    assert fabench("report", "run").stdout == fabench(*args, "--resume").stdout == result.stdout
    assert "the suite differs (deployment)" in fabench(*args, "--resume", "--max-error", "1%").output
