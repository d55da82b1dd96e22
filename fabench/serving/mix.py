"""The built-in mix of requests, for those who have no trace."""

import os
import random
from pathlib import Path

from fabench.errors import SuiteError
from fabench.serving.trace_rows import Columns
from fabench.serving.traces import Trace, TracedRequest, load_trace

MIX = "mix"
# How many requests have so many prompt and output tokens: chat, retrieval and long documents.
KINDS = ((700, TracedRequest(1024, 256)), (250, TracedRequest(6144, 512)), (50, TracedRequest(28_672, 512)))


def is_mix(name: str, home: Path) -> bool:
    """A file of that name comes first."""
    return name == MIX and not os.path.lexists(home / name)


def find_trace(name: str, home: Path, columns: Columns | None = None, prefix_caching: bool = False) -> Trace:
    if not is_mix(name, home):
        return load_trace(home / Path(name).expanduser(), columns, prefix_caching)
    if columns or prefix_caching:
        raise SuiteError(f"the built-in trace `{MIX}` has no columns, and no hashes for prefix caching")
    requests = [request for count, request in KINDS for _ in range(count)]
    draw = random.Random(0)
    requests.sort(key=lambda _: draw.random())  # unlike `shuffle`, this is the same in every Python
    return Trace(requests, [0] * len(requests), 0, 0)
