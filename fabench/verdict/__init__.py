"""Judge a run: its gates, its regressions against another run, and advice. Nothing here imports torch."""

from fabench.verdict.advice import Advice
from fabench.verdict.changes import Change
from fabench.verdict.comparison import Comparison, compare
from fabench.verdict.gates import GateResult, Reading
from fabench.verdict.judgement import Verdict, judge

__all__ = ["Advice", "Change", "Comparison", "GateResult", "Reading", "Verdict", "compare", "judge"]
