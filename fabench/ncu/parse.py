"""From the text that Nsight Compute prints to launches with numbers in base units."""

import math
import re
from collections import defaultdict

from fabench.ncu.causes import NcuError, diagnose
from fabench.ncu.csv_pages import read_csv_pages
from fabench.ncu.launch import Launch, PrintedLaunch, Report
from fabench.ncu.numbers import base_unit, decimal_mark, read_value
from fabench.ncu.text_pages import read_text_pages

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def parse_report(text: str) -> Report:
    """Read a raw or details page or a summary, as CSV or text, with or without the program's output around it."""
    text = _COLOUR.sub("", text).replace("\ufeff", "")
    lines = re.split(r"\r*\n|\r", text)
    trouble = diagnose(text)
    warnings = [trouble] if trouble else []
    printed = read_csv_pages(lines, warnings) or read_text_pages(lines)
    if not printed:
        raise NcuError(
            trouble
            or "no kernel launch found. Expected the raw or details page of Nsight Compute or its summary, as CSV or "
            "text, or a .ncu-rep file. A CSV needs the columns Kernel Name, and ID or Invocations."
        )
    mark = decimal_mark(cell for launch in printed for cell in launch.cells)
    return Report([_convert(launch, mark, index) for index, launch in enumerate(printed)], warnings)


def _convert(printed: PrintedLaunch, mark: str, index: int) -> Launch:
    units_of = defaultdict(set)
    for cell in printed.cells:
        units_of[cell.name].add(base_unit(cell.unit)[0])
    metrics: dict[str, float | str | None] = {}
    units = {}
    for cell in printed.cells:
        value, unit = read_value(cell, mark), base_unit(cell.unit)[0]
        # The details page gives one label to different metrics: Memory Throughput is a share of peak and a rate.
        name = f"{cell.name} [{unit}]" if len(units_of[cell.name]) > 1 else cell.name
        if metrics.get(name, value) != value:
            name = f"{name} [{cell.section}]"
        metrics[name], units[name] = value, unit
    grid = re.fullmatch(r"\(?(\d+), +(\d+), +(\d+)\)?", printed.grid)
    blocks = math.prod(map(int, grid.groups())) if grid else None
    capability = printed.capability.replace(",", ".")
    return Launch(printed.kernel, metrics, units, blocks, capability, printed.nvtx, printed.invocations, index)
