"""How often `fabench history` finds a step, in a simulation: python benchmarks/history_search.py [SEEDS]

The search and the statistics are the real ones. The rounds are drawn, with the noise that `fabench ab` had on the ten
records of suites/ci.yaml on an H100: seven ordinary ones, a call of 11 us and two of 30 ms.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fabench.errors import Exit
from fabench.results import Environment
from fabench.results.history import Attempt, History, Measurement, Series
from fabench.revisions.commits import Commit
from fabench.suite import parse_suite
from fabench.verdict.history.judgement import HistoryVerdict
from fabench.verdict.history.survey import Digests, Question, Survey
from fabench.verdict.slowdown import paired_cost


class Noise(NamedTuple):
    """Standard deviations of the ratio of two commits' times."""

    call_us: float
    processes: float  # from one pair of processes to the next, which no interval shows
    round: float
    rounds: int


ORDINARY = Noise(1300, 0.0004, 0.003, 120)  # within 0.13%, and to 0.1% at 95%
SHORT = Noise(11, 0.005, 0.003, 120)  # read 0.6% off
LONG = Noise(30_000, 0.0004, 0.04, 30)  # intervals of about 4% to a side
CI_SUITE = (*[ORDINARY] * 7, SHORT, LONG, LONG)

# The factor on a case's time at a commit, by their numbers; or a status, where the commit fails.
Truth = Callable[[int, int], float | str]


def commit_at(position: int) -> Commit:
    return Commit(f"{position:040x}", f"c{position}", f"tree{position}", subject=f"Change number {position}")


class Simulation:
    """`outliers` is the share of all measurements that are 2% off, with as narrow an interval as ever."""

    def __init__(self, truth: Truth, noises: tuple[Noise, ...] = CI_SUITE, seed: int = 0, outliers: float = 0) -> None:
        self.truth, self.noises, self.outliers = truth, noises, outliers
        self.history = History()
        self.machine = Environment(device="cuda", gpu="Simulated GPU", card="first")
        self.pairs: list[tuple[int, int, int]] = []  # the commits of each job, and its number of cases
        self._random = random.Random(seed)
        lengths = [1024 * (number + 1) for number in range(len(noises))]
        self.suite = parse_suite(f"workloads: [{{name: prefill, seq_len: {lengths}, kernels: fused}}]")
        self.series = [Series(case.case_id, "fused") for case in self.suite.cases]

    def run(self, first: int, last: int, jobs: int = 10_000, retry: bool = False, samples: int = 8) -> HistoryVerdict:
        """As the command does, and as if it were killed after so many `jobs`."""
        commits = [commit_at(position) for position in range(first, last + 1)]
        question = Question(commits, dict.fromkeys(self.series, Digests()), samples, others=self.history.trees)
        self.history = Survey(question, self.history).without_doubts(retry)
        while (job := (survey := Survey(question, self.history)).next_job()) and (jobs := jobs - 1) >= 0:
            old, new = int(job.old, 16), int(job.new, 16)
            self.pairs.append((old, new, len(job.series)))
            history, machine = self.history.on(self.machine)
            made = [self._measure(series, old, new, machine) for series in job.series]
            trees = {each.id: each.tree for each in map(commit_at, (old, new))}
            self.history = history.holding([*history.measurements, *made], trees)
        return HistoryVerdict(survey, self.suite)

    def _measure(self, series: Series, old: int, new: int, machine: int) -> Measurement:
        case = self.series.index(series)
        noise, factors = self.noises[case], [self.truth(case, position) for position in (old, new)]
        attempts = [
            Attempt(commit=commit_at(position).id, status=factor)
            if isinstance(factor, str)
            else Attempt(commit=commit_at(position).id, status="ok", latency_us=noise.call_us * factor)
            for position, factor in zip((old, new), factors, strict=True)
        ]
        if unbuilt := [attempt for attempt in attempts if attempt.status == "unbuilt"]:
            return Measurement(**series._asdict(), attempts=unbuilt[:1])
        if any(attempt.status != "ok" for attempt in attempts):
            return Measurement(**series._asdict(), attempts=attempts, machine=machine)
        draw = self._random
        bias = draw.gauss(0, noise.processes) + (draw.choice((-0.02, 0.02)) if draw.random() < self.outliers else 0)
        rounds = [factors[1] * math.exp(draw.gauss(bias, noise.round)) for _ in range(noise.rounds)]
        cost = paired_cost([factors[0]] * noise.rounds, rounds)
        return Measurement(**series._asdict(), attempts=attempts, machine=machine, cost=cost)


def trial(seed: int, change: float, outliers: float = 0) -> Mapping[str, int]:
    """32 commits after the first, of which one makes an ordinary case slower by `change`."""
    draw = random.Random(f"plant {seed}")
    culprit, slowed = draw.randint(1, 32), draw.randrange(CI_SUITE.count(ORDINARY))
    simulation = Simulation(lambda case, at: 1 + change * (case == slowed and at >= culprit), CI_SUITE, seed, outliers)
    verdict = simulation.run(0, 32)
    planted = (simulation.series[slowed], culprit - 1, culprit) if change else None
    found = [(series, step.before, step.after) for series, step in verdict.steps]
    return {
        "found": planted in found,
        "another step": any(each != planted for each in found),
        "right exit code": verdict.exit_code == (Exit.FAILED if change else Exit.OK),
        "at most 12 commits": len(verdict.survey.tried) <= 12,
        "commits": len(verdict.survey.tried),
        "pairs": len(simulation.pairs),
    }


def main(seeds: int) -> None:
    for name, change, outliers in (
        ("2% slower", 0.02, 0),
        ("1% slower", 0.01, 0),
        ("unchanged", 0, 0),
        ("2% slower, and 1 measurement in 100 is 2% off", 0.02, 0.01),
    ):
        trials = [trial(seed, change, outliers) for seed in range(seeds)]
        totals: Counter[str] = Counter()
        for each in trials:
            totals.update(each)
        costs = ", ".join(
            f"{totals.pop(key) / seeds:.1f} {key} (at most {max(each[key] for each in trials)})"
            for key in ("commits", "pairs")
        )
        print(f"{name}, of {seeds} seeds: {', '.join(f'{key} {int(n)}' for key, n in totals.items())}; {costs}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
