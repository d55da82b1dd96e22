"""What Nsight Compute says about kernel launches: first as it was printed, then as numbers."""

import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple


class Cell(NamedTuple):
    """One metric as printed, and the line it stands on."""

    name: str
    unit: str
    text: str
    line: int
    section: str = ""


@dataclass
class PrintedLaunch:
    """A launch whose numbers are still text: only the whole file tells how to read `1.024`."""

    kernel: str
    grid: str = ""
    capability: str = ""
    nvtx: str = ""
    cells: list[Cell] = field(default_factory=list)
    invocations: int = 1


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Metrics are in base units (ns, byte, byte/s, hz); one that ncu left empty is None."""

    kernel: str
    metrics: dict[str, float | str | None]
    units: dict[str, str] = field(default_factory=dict)
    blocks: int | None = None
    capability: str = ""
    nvtx: str = ""
    invocations: int = 1  # in a summary, the launches that the metrics are the averages of
    index: int = 0  # its place in the file

    def number(self, *names: str, unit: str | None = None) -> float | None:
        """The first of these metrics, in any letter case, that holds a number; with `unit`, one in that unit."""
        printed = filter(None, (self._printed_names.get(_folded(name)) for name in names))
        values = (self.metrics[name] for name in printed if unit in (None, self.units.get(name)))
        return next((value for value in values if isinstance(value, int | float)), None)

    @cached_property
    def _printed_names(self) -> dict[str, str]:
        return {_folded(name): name for name in self.metrics}


@dataclass(frozen=True)
class Report:
    """The launches of one file, and whatever casts doubt on them."""

    launches: list[Launch]
    warnings: list[str]


@cache
def _folded(name: str) -> str:
    """Without what a spreadsheet's tidying of headers changes: letter case, and underscores against spaces."""
    return re.sub("[ _]+", " ", name.lower())
