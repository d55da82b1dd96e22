"""What a report says about a verdict: its gates, the records that failed or are missing, and advice."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fabench.report.document import Cell, Column, Room, Section, Table, Tone, shortened
from fabench.report.figures import CROSSES_NOTE, interval_cell
from fabench.results import Record
from fabench.verdict import GateResult, Verdict
from fabench.verdict.wording import count, status_of

_TONES: dict[str, Tone] = {"passed": "good", "failed": "bad", "skipped": "doubt"}


def headline(verdict: Verdict) -> Cell:
    return Cell(verdict.headline, tone="good" if verdict.passed else "bad")


def verdict_sections(verdict: Verdict) -> list[Section]:
    """All that is judged, with what failed last."""
    return [gates_section(verdict), *remark_sections(verdict), *failure_sections(verdict)]


def failure_sections(verdict: Verdict) -> list[Section]:
    return [
        _gates("Failed gates", [result for result in verdict.gates if _fails(result, verdict)]),
        Section("Failed records", items=_by_reason(verdict.faults)),
        Section("Not measured", items=_by_reason(verdict.absent if verdict.gaps or verdict.obstacles else ())),
    ]


def gates_section(verdict: Verdict, doubtful_only: bool = False) -> Section:
    """Those that fail nothing: the skipped and the close ones first."""
    others = [result for result in verdict.gates if not _fails(result, verdict)]
    doubtful = [result for result in others if result.outcome != "passed" or result.close]
    if doubtful_only:
        return _gates("Close or skipped gates", doubtful)
    outcomes = Counter(result.outcome for result in others)
    title = f"Gates: {', '.join(f'{number:,} {outcome}' for outcome, number in outcomes.items())}"
    clear = [result for result in others if result.outcome == "passed" and not result.close]
    return replace(_gates(title, doubtful + clear), folded=True)


def remark_sections(verdict: Verdict) -> list[Section]:
    absent = () if verdict.gaps or verdict.obstacles else verdict.absent
    return [
        Section("Not measured", items=_by_reason(absent), folded=True),
        Section("Advice", items=[f"{piece.finding} {piece.next_step}" for piece in verdict.advice], folded=True),
    ]


def _fails(result: GateResult, verdict: Verdict) -> bool:
    return result.outcome == "failed" or (result.outcome == "skipped" and bool(verdict.gaps))


def _gates(title: str, results: Sequence[GateResult]) -> Section:
    columns = [Column("result"), Column("gate"), Column("figure", True), Column("95% interval", True, Room.WIDE)]
    rows = [
        [
            Cell(
                ("FAILED" if result.outcome == "failed" else result.outcome) + (" (close)" if result.close else ""),
                tone=_TONES[result.outcome],
            ),
            Cell(result.name),
            Cell(result.figure, result.estimate.value if result.estimate else None),
            interval_cell(result.estimate),
            Cell(shortened(result.detail, 500)),
        ]
        for result in results
    ]
    footnotes = [CROSSES_NOTE] if any(result.crosses_precisions and result.estimate for result in results) else []
    if any(result.close for result in results):
        footnotes.append("Close: a 95% interval holds the threshold. The median decides.")
    return Section(title, table=Table([*columns, Column("on")], rows), footnotes=footnotes)


def _by_reason(records: Sequence[Record]) -> list[str]:
    groups = defaultdict(list)
    for record in records:
        groups[record.kernel, shortened(status_of(record), 500)].append(record.case_id)
    return [
        f"{kernel} on {cases[0]}{' and ' + count(len(cases) - 1, 'other case') if cases[1:] else ''}: {status}"
        for (kernel, status), cases in groups.items()
    ]
