"""The page on CI and its workflow, followed in a new repository."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.cli.repositories import commit, git

DOCS = Path(__file__).parents[2] / "docs"
WORKFLOW = yaml.safe_load((DOCS / "examples/github-actions.yml").read_text())


def test_the_workflow_runs_only_what_was_pushed_and_pastes_no_name_into_a_script():
    assert list(WORKFLOW[True]) == ["push"]  # YAML reads `on` as true
    assert WORKFLOW["permissions"] == {"contents": "read"} and "permissions" not in WORKFLOW["jobs"]["measure"]
    assert not any("${{" in step.get("run", "") for job in WORKFLOW["jobs"].values() for step in job["steps"])


@pytest.mark.long
def test_the_workflow_passes_the_pull_request_that_adds_the_pages_kernel(tmp_path, monkeypatch, without_gpu):
    page = (DOCS / "ci.md").read_text()
    kernel, suite = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "yaml"))
    monkeypatch.chdir(tmp_path)
    commit({"README": ""}, "repo")
    git("-C", "repo", "update-ref", "refs/remotes/origin/main", "HEAD")
    commit({WORKFLOW["env"]["KERNEL"].partition(":")[0]: kernel, WORKFLOW["env"]["SUITE"]: suite}, "repo")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = without_gpu | WORKFLOW["env"] | {"RUNNER_TEMP": str(tmp_path), "MAIN": "main", "PATH": path}
    for step in WORKFLOW["jobs"]["measure"]["steps"]:
        if step.get("run", "").startswith("fabench"):
            subprocess.run(["bash", "-e", "-c", step["run"]], cwd="repo", env=variables, check=True)
    [join] = [step["run"] for step in WORKFLOW["jobs"]["report"]["steps"] if "STEP_SUMMARY" in step.get("run", "")]
    subprocess.run(["bash", "-e", "-c", join], cwd="fabench", env=variables | {"GITHUB_STEP_SUMMARY": "summary"})
    assert re.findall(r"^\*\*([A-Z ]*[A-Z])", Path("fabench/summary").read_text(), re.MULTILINE) == [
        "NO REGRESSION",
        "PASSED",
        "PASSED",
    ]
