"""Random steps over the shapes of `suites/served.yaml`, to find one that is slow.

    python -m benchmarks.random_steps SEED [COUNT] > steps.yaml
    fabench sweep steps.yaml

The sweep's report lists the worst losses, and profiles them.
"""

import math
import random
import sys
from pathlib import Path
from typing import Any

import yaml

SERVED = Path(__file__).parent.parent / "suites" / "served.yaml"
MAX_LEN, MAX_TOKENS, MAX_KEYS = 32768, 8192, 1 << 19  # of a request; of a step's queries; of its keys


def log_uniform(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def draw_step(draw: random.Random) -> list[dict[str, int]]:
    """Requests that decode, all with drafts of one length, and up to eight chunks, half of them after a prefix."""
    chunks = draw.choice((0, 0, 1, 1, 2, 4, 8))
    decoding = 0 if chunks and draw.random() < 0.2 else log_uniform(draw, 1, 256)
    draft, usual = draw.choice((1, 1, 1, 2, 4, 8)), log_uniform(draw, 256, 16384)
    lengths = [(log_uniform(draw, 16, MAX_TOKENS // chunks), draw.random() < 0.5) for _ in range(chunks)]
    lengths += [(draft, True)] * decoding
    step, tokens, keys = [], 0, 0
    for q_len, has_prefix in lengths:
        kv_len = min(q_len + has_prefix * round(draw.lognormvariate(math.log(usual), 0.6)), MAX_LEN)
        tokens, keys = tokens + q_len, keys + kv_len
        if tokens > MAX_TOKENS or keys > MAX_KEYS:
            break
        step.append({"q_len": q_len, "kv_len": kv_len})
    return step


def draw_suite(seed: int, count: int) -> dict[str, Any]:
    suite, draw = yaml.safe_load(SERVED.read_text()), random.Random(seed)
    del suite["defaults"]["requests"]
    shapes = [(workload, shape) for workload in suite["workloads"] for shape in workload.pop("cases")]
    for index in sorted(draw.choices(range(len(shapes)), k=count)):
        workload, shape = shapes[index]
        one = {key: draw.choice(value) if isinstance(value, list) else value for key, value in shape.items()}
        workload.setdefault("cases", []).append(one | {"requests": [draw_step(draw)]})
    workloads = [workload for workload in suite["workloads"] if "cases" in workload]
    return suite | {"name": f"random-steps-{seed}", "workloads": workloads}


def main(seed: str, count: str = "200") -> None:
    yaml.safe_dump(draw_suite(int(seed), int(count)), sys.stdout, default_flow_style=None, sort_keys=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
