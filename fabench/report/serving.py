"""What a report says about requests that an engine served."""

import json
from collections.abc import Sequence

from fabench.report.document import Cell, Column, Room, Section, Table
from fabench.report.figures import CaseNames, figure_cell, format_figure, interval_cell
from fabench.results import FAILING_STATUSES, Estimate, Record, Run
from fabench.verdict.gates import stored_speedup
from fabench.verdict.wording import crosses_precisions

_FIGURES = {"first_token_ms": "first token", "token_ms": "per token", "tokens_per_s": "tokens/s"}


def serving_section(run: Run, records: Sequence[Record], title: str, footnotes: Sequence[str]) -> Section:
    names = CaseNames([record.case for record in records])
    columns = [Column("case", groups=True), Column("kernel"), Column("all served", True), Column("speedup", True)]
    columns.append(Column("95% interval", True, Room.WIDE))
    for heading in _FIGURES.values():
        columns += [Column(heading, True), Column("95% interval", True, Room.WIDE)]
    columns += [Column("logits off by", True, Room.WIDE), Column("what ran", needs=Room.PAGE)]
    rows = []
    for record in records:
        row = [Cell(names.name(record.case), record.case.kv_len), Cell(record.kernel)]
        if record.status != "ok":
            row += [Cell(record.status, tone="bad" if record.status in FAILING_STATUSES else "doubt"), Cell(), Cell()]
        elif record.kernel == record.baseline:
            row += [figure_cell("latency_us", record.latency_us), Cell("base", 1), Cell()]
        else:
            crosses = crosses_precisions(record, run.record(record.case_id, record.baseline))
            row += [figure_cell("latency_us", record.latency_us), figure_cell("speedup", record.speedup, crosses)]
            row.append(interval_cell(stored_speedup(record)))
        for metric in _FIGURES:
            row += [figure_cell(metric, getattr(record, metric)), _interval(metric, record.estimate(metric))]
        ran = " ".join(filter(None, (record.path, record.config)))
        rows.append([*row, figure_cell("logit_error", record.logit_error), Cell(ran)])
    caption = f"{names.caption} Baseline: {records[0].baseline}. Engine: {json.dumps(run.suite.engine_args)}."
    return Section(title, caption, Table(columns, rows), footnotes=list(footnotes))


def _interval(metric: str, estimate: Estimate | None) -> Cell:
    if estimate is None or estimate.low is None:
        return Cell()
    return Cell(f"{format_figure(metric, estimate.low)} to {format_figure(metric, estimate.high)}", estimate.low)
