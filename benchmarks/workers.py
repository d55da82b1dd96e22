"""What a second CPU worker saves on a suite of 40 cases: python benchmarks/workers.py [local|ray]

Each time is that of a whole `fabench sweep`, with its start and its reports. It needs two idle cores.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fabench.results import read_run

SUITE = """
baseline: sdpa
defaults: {heads: 2, kv_heads: [1, 2], head_dim: 32, causal: [false, true]}
workloads:
  - {op: prefill, seq_len: [32, 48, 64, 96, 128], kernels: portable}
  - {op: decode, kv_len: [64, 128, 192, 256, 384], kernels: portable}
"""


def seconds(folder: Path, devices: str, executor: str) -> float:
    flags = ["--device", devices, "--executor", executor, "--out", "run", "--force"]
    began = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-m", "fabench", "sweep", "suite.yaml", *flags], cwd=folder, capture_output=True, text=True
    )
    elapsed = time.perf_counter() - began
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    print(f"--device {devices:8} {len(read_run(folder / 'run').cases)} cases in {elapsed:.1f} s", flush=True)
    return elapsed


def main(executor: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "suite.yaml").write_text(SUITE)
        one, two = (seconds(Path(scratch), devices, executor) for devices in ("cpu", "cpu,cpu"))
    print(f"Two workers take {two / one:.2f} of one's time.")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "local")
