"""How small a change `fabench ab` resolves on this GPU: python benchmarks/ab_sensitivity.py [RUNS]

A scratch repository holds one kernel. Its new revision works on 101 sequences where it is given 100, and is unchanged
on a batch of 99. Every run is a `fabench ab` of its own, with fresh processes.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from fabench.results import read_run
from fabench.suite import bundled_suites
from fabench.verdict import compare
from fabench.verdict.slowdown import PAIRED_TOLERANCES

SUITE = """
budget_s: 1.5
kernels:
  subject: {call: "subject.py:attend", prepare: "subject.py:add_work"}
defaults: {batch: [99, 100], dtype: bf16, causal: true}
workloads:
  - {op: prefill, seq_len: 2K, heads: 8, kernels: subject}
  - {op: decode, kv_len: 16K, kernels: subject}
"""
SETTING = 'os.environ.get("FABENCH_SELFTEST_SLOWDOWN")'


def make_repository(folder: Path) -> None:
    subject = bundled_suites()["selftest"].with_name("selftest_subject.py").read_text()
    assert SETTING in subject
    for name, text in {"suite.yaml": SUITE, "subject.py": subject}.items():
        (folder / name).write_text(text)
    author = ["-c", "user.name=fabench", "-c", "user.email=fabench@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Old"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    (folder / "subject.py").write_text(subject.replace(SETTING, "batch == 100"))


def main(runs: int) -> None:
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_repository(folder)
        command = [sys.executable, "-m", "fabench", "ab", "suite.yaml", "HEAD", "--out", "out", "--force"]
        for _ in range(runs):
            if subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode > 1:
                sys.exit("fabench ab could not run")
            old, new = (read_run(folder / "out" / side) for side in ("old", "new"))
            for change in compare(old, new, PAIRED_TOLERANCES["cuda"]).changes:
                if change.metric == "latency_us" and change.cost:
                    name = (
                        f"{change.record.case.op}, {'1% more work' if change.record.case.batch == 100 else 'unchanged'}"
                    )
                    found[name].append((change.cost.value - 1, change.outcome == "regressed"))
                    print(f"{name}: {change.cost.value - 1:+.3%}, {change.outcome}", file=sys.stderr)
    for name, results in found.items():
        changes, alarms = zip(*results, strict=True)
        print(f"{name:22} {min(changes):+.2%} to {max(changes):+.2%}, {sum(alarms)} alarms in {len(alarms)} runs")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
