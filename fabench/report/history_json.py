"""`fabench history --json`. A change is a share of the time: 0.02 is 2% slower."""

import json
from typing import Any

from fabench.results import Estimate
from fabench.results.history import Series
from fabench.verdict.history.judgement import HistoryVerdict
from fabench.verdict.history.search import Search, Step


def history_json(verdict: HistoryVerdict) -> str:
    survey = verdict.survey
    ids = [commit.id for commit in survey.commits]

    def step_of(series: Series, step: Step) -> dict[str, Any]:
        return {
            "commit": ids[step.after],
            **series._asdict(),
            **_change(step.cost),
            "subject": survey.commits[step.after].subject,
            "before": ids[step.before],
            "skipped": ids[step.before + 1 : step.after],
            "stands": step.stands,
            "undone_by": None if step.undone_by is None else ids[step.undone_by],
        }

    def points_of(search: Search) -> list[dict[str, Any]]:
        levels = search.levels()
        attempts = ((position, search.timeline.attempts[ids[position]]) for position in search.timeline.tried)
        return [
            {"commit": each.commit, "status": each.status, "reason": each.reason, **_change(levels.get(position))}
            for position, each in attempts
        ]

    whole = {
        "headline": verdict.headline,
        "exit_code": verdict.exit_code,
        "first": ids[0],
        "last": ids[-1],
        "measured": [ids[position] for position in survey.tried],
        "steps": [step_of(*each) for each in verdict.steps],
        "gradual": [{"since": ids[since], **each._asdict(), **_change(cost)} for each, (since, cost) in verdict.creeps],
        "series": [{**series._asdict(), "points": points_of(search)} for series, search in survey.searches.items()],
    }
    return json.dumps(whole, indent=1)


def _change(cost: Estimate | None) -> dict[str, float | None]:
    ends = zip(("change", "change_low", "change_high"), cost or (None,) * 3, strict=True)
    return {name: end and round(end - 1, 6) for name, end in ends}
