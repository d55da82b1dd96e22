"""The search for steps and its verdict, on simulated measurements."""

import random
from itertools import pairwise

import pytest

from benchmarks.history_search import CI_SUITE, LONG, ORDINARY, SHORT, Noise, Simulation, commit_at, trial
from fabench.verdict.history.judgement import HistoryVerdict
from fabench.verdict.history.survey import Digests, Question, Survey

ONE, TWO = (ORDINARY,), (ORDINARY, ORDINARY)
BUSY = Noise(1300, 0, 0.5, 12)


def factors(changes, failures=()):
    """`changes` and `failures` are by commit, and hold for every case."""

    def truth(case, at):
        factor = 1.0
        for position, change in changes.items():
            factor *= change if at >= position else 1
        return dict(failures).get(at, factor)

    return truth


def steps(verdict):
    first = int(verdict.survey.commits[0].id, 16)
    return [(first + s.before, first + s.after, round(s.cost.value, 2), s.stands) for _, s in verdict.steps]


def commits(pairs):
    return {position for *pair, _ in pairs for position in pair}


@pytest.mark.parametrize("change", [0.02, 0])
def test_among_32_commits_it_finds_the_one_that_costs_a_case_2_percent_in_at_most_12(change):
    for seed in range(20):
        result = trial(seed, change)
        assert (result["found"], result["another step"]) == (bool(change), False), seed
        assert result["right exit code"] and result["commits"] <= 12, seed


@pytest.mark.parametrize(
    ("changes", "found", "code"),
    [
        ({}, [], 0),
        ({1: 1.02}, [(0, 1, 1.02, True)], 1),
        ({32: 1.02}, [(31, 32, 1.02, True)], 1),
        ({9: 0.8}, [(8, 9, 0.8, False)], 0),
        ({9: 1.02, 11: 1.05}, [(8, 9, 1.02, True), (10, 11, 1.05, True)], 1),
        ({7: 2, 22: 0.5}, [(6, 7, 2, False), (21, 22, 0.5, False)], 0),
        ({7: 2, 22: 0.6}, [(6, 7, 2, True), (21, 22, 0.6, False)], 1),
        ({5: 0.5, 19: 1.1}, [(4, 5, 0.5, False), (18, 19, 1.1, True)], 1),
        ({3: 1.25, 10: 0.8, 21: 1.25}, [(2, 3, 1.25, False), (9, 10, 0.8, False), (20, 21, 1.25, True)], 1),
    ],
)
def test_a_slowdown_stands_until_a_later_commit_is_as_fast_as_the_one_before_it(changes, found, code):
    verdict = Simulation(factors(changes), ONE).run(0, 32)
    assert (steps(verdict), verdict.exit_code, verdict.creeps) == (found, code, [])
    undone = [step.undone_by for _, step in verdict.steps if step.is_slower and not step.stands]
    assert undone == [after for _, after, cost, _ in found if cost < 1][: len(undone)]


def test_each_case_is_bisected_alone():
    simulation = Simulation(lambda case, at: 1.03 if at >= (6, 27)[case] else 1, TWO)
    verdict = simulation.run(0, 32)
    assert [(series, step.after) for series, step in verdict.steps] == list(
        zip(simulation.series, (6, 27), strict=True)
    )
    assert [cases for *_, cases in simulation.pairs[:9]] == [2] * 8 + [1]
    assert (
        verdict.headline == "REGRESSED: 2 slowdowns stand at c32, since c6 and c27; 2 steps; 13 of 33 commits measured"
    )


def test_more_samples_see_a_slowdown_that_lasts_for_one_commit():
    simulation = Simulation(factors({9: 2, 10: 0.5}), ONE)
    assert steps(simulation.run(0, 32)) == []
    assert [after for _, after, *_ in steps(simulation.run(0, 32, samples=32))] == [9, 10]


@pytest.mark.parametrize(("gain", "since"), [(1, 0), (0.5, 2)])
def test_a_slowdown_that_no_single_commit_makes_is_no_pass(gain, since):
    verdict = Simulation(lambda case, at: 1.001**at * (gain if at > 1 else 1), ONE).run(0, 32)
    assert (verdict.exit_code, verdict.standing, [creep.since for _, creep in verdict.creeps]) == (1, [], [since])


def test_short_calls_have_the_floor_of_ab():
    verdict = Simulation(factors({9: 1.012}), (SHORT._replace(processes=0), ORDINARY)).run(0, 32)
    assert [series.case_id for series, _ in verdict.steps] == ["prefill/seq_len=2K"]


@pytest.mark.parametrize(("job", "changes"), [(1, {}), (4, {}), (4, {11: 1.02}), (7, {30: 1.02}), (9, {11: 1.02})])
@pytest.mark.parametrize("error", [1.02, 1 / 1.02])
def test_one_bad_measurement_neither_makes_a_step_nor_hides_one(job, changes, error):
    truth = factors(changes)

    def off(case, at):
        return truth(case, at) * (error if len(simulation.pairs) == job and at else 1)

    simulation = Simulation(off, ONE)
    verdict = simulation.run(0, 32)
    assert [after for _, after, *_ in steps(verdict)] == list(changes)
    assert verdict.exit_code == bool(changes)
    assert job != 4 or changes or len(verdict.survey.tried) == 9


@pytest.mark.parametrize("status", ["unbuilt", "wrong", "crashed"])
def test_a_step_among_broken_commits_is_narrowed_to_them(status):
    verdict = Simulation(factors({15: 1.1}, dict.fromkeys(range(11, 19), status)), ONE).run(0, 32)
    assert steps(verdict) == [(10, 19, 1.1, True)]
    assert "since one of c10..c19" in verdict.headline


def test_a_working_commit_inside_a_short_run_is_found_and_a_long_run_is_not_tried_whole():
    broken = dict.fromkeys((10, 11, 12, 14, 15, 16), "wrong")
    assert steps(Simulation(factors({12: 1.1}, broken), ONE).run(0, 32)) == [(9, 13, 1.1, True)]
    verdict = Simulation(factors({500: 1.1}, dict.fromkeys(range(300, 700), "unbuilt")), ONE).run(0, 1000)
    assert (steps(verdict), len(verdict.survey.tried) < 25) == ([(299, 700, 1.1, True)], True)


@pytest.mark.parametrize(
    ("at", "status", "code", "words"),
    [
        ([12], "unbuilt", 0, "NO REGRESSION at c32 in 1 record; a slowdown of over 0.5% is ruled out"),
        ([30, 31, 32], "wrong", 1, "REGRESSED: 1 record wrong at c32"),
        ([32], "unsupported", 1, "REGRESSED: 1 record unsupported at c32"),
        ([32], "unbuilt", 2, "INCOMPLETE: at c32, fused could not be measured (unbuilt)"),
        ([0, 1, 2], "unbuilt", 2, "at c0, fused could not be measured (unbuilt). Start the range at c3"),
        ([0, 1, 2], "unsupported", 0, "not covered: part of the range in 1 record"),
        ([0], "wrong", 0, "not covered: part of the range in 1 record"),
        (range(32), "unsupported", 2, "no kernel ran the same case at two commits"),
        (range(33), "unsupported", 2, "at c32, fused could not be measured (unsupported)"),
        (range(33), "unbuilt", 2, "at c32, fused could not be measured (unbuilt)"),
    ],
)
def test_a_pass_needs_both_ends(at, status, code, words):
    simulation = Simulation(factors({}, dict.fromkeys(at, status)), ONE)
    verdict = simulation.run(0, 32)
    assert (verdict.exit_code, words in verdict.headline) == (code, True), verdict.headline
    strict = HistoryVerdict(verdict.survey, simulation.suite, strict=True)
    assert strict.exit_code == (1 if "not covered" in words else code)


def test_a_step_is_found_after_a_first_commit_that_does_not_build():
    verdict = Simulation(factors({20: 1.02}, {0: "unbuilt"}), ONE).run(0, 32)
    assert (steps(verdict), verdict.exit_code) == ([(19, 20, 1.02, True)], 1)


def test_times_that_cannot_tell_are_no_pass_and_are_measured_again():
    simulation = Simulation(factors({}), (BUSY,))
    verdict = simulation.run(0, 8)
    assert (verdict.exit_code, verdict.headline[:11]) == (4, "CANNOT TELL")
    simulation.noises = ONE
    verdict = simulation.run(0, 8)
    assert (verdict.exit_code, "too uncertain" in verdict.headline) == (0, True)
    assert "too uncertain" not in simulation.run(0, 8, retry=True).headline


def test_wide_intervals_do_not_outvote_a_narrow_one():
    simulation = Simulation(factors({1: 1.02}), ONE)
    simulation.run(0, 1, jobs=1)
    simulation.noises = (LONG._replace(rounds=10),)
    assert simulation.run(0, 1).exit_code == 4


def test_wide_intervals_do_not_undo_a_slowdown():
    simulation = Simulation(factors({5: 1.02}), ONE)
    simulation.run(0, 8)
    simulation.noises = (LONG._replace(round=0.025, rounds=10),)
    assert steps(simulation.run(0, 9)) == [(4, 5, 1.02, True)]


def test_a_failure_that_bars_a_pass_is_tried_again_and_others_on_request():
    simulation = Simulation(factors({}, {4: "unbuilt", 8: "oom"}), ONE)
    assert simulation.run(0, 8).exit_code == 1
    simulation.truth, simulation.pairs = factors({}), []
    assert (simulation.run(0, 8).exit_code, commits(simulation.pairs)) == (0, {0, 8})
    simulation.run(0, 8, retry=True)
    assert commits(simulation.pairs) == {0, 4, 8}


def test_the_next_day_measures_only_the_new_commits():
    simulation = Simulation(factors({13: 1.02, 38: 1.05}), TWO)
    simulation.run(0, 32)
    simulation.pairs = []
    assert (simulation.run(0, 32).exit_code, simulation.pairs) == (1, [])
    assert (len(simulation.run(0, 35).steps), simulation.pairs) == (2, [(0, 35, 2)])
    verdict = simulation.run(0, 40)
    assert {after for _, after, *_ in steps(verdict)} == {13, 38}
    assert min(commits(simulation.pairs) - {0}) == 35


def test_a_range_that_slides_keeps_its_fixed_commit_for_as_long_as_that_runs():
    simulation = Simulation(factors({13: 1.02}), ONE)
    simulation.run(0, 32)
    simulation.pairs = []
    assert steps(simulation.run(3, 35)) == [(12, 13, 1.02, True)]
    assert sorted(simulation.pairs) == [(0, 3, 1), (0, 35, 1)]
    simulation.truth = factors({13: 1.02, 37: 1.1}, {0: "unbuilt"})
    assert steps(simulation.run(3, 38)) == [(12, 13, 1.02, True), (36, 37, 1.1, True)]


@pytest.mark.parametrize(("new", "found"), [({}, []), ({34: 1.03}, [34])])
def test_another_card_neither_makes_a_step_nor_hides_one(new, found):
    simulation = Simulation(factors({5: 0.5}), ONE)
    simulation.run(0, 32)
    simulation.machine = simulation.machine.model_copy(update={"card": "second"})
    simulation.truth, simulation.pairs = factors({5: 0.5 / 1.03} | new), []
    verdict = simulation.run(0, 35)
    assert ([after for _, after, *_ in steps(verdict)], verdict.exit_code) == ([5, *found], len(found))
    assert commits(simulation.pairs) <= {0, 5, 32, 33, 34, 35}


def test_a_rewritten_commit_with_the_same_files_keeps_its_measurements():
    simulation = Simulation(factors({13: 1.02}), ONE)
    simulation.run(0, 32)
    series = dict.fromkeys(simulation.series, Digests())
    reworded = [commit_at(at)._replace(id=commit_at(at + 100).id) for at in range(33)]
    survey = Survey(Question(reworded, series, 8), simulation.history)
    assert (survey.next_job(), steps(HistoryVerdict(survey, simulation.suite))) == (None, [(112, 113, 1.02, True)])
    rebased = [commit_at(at + 100 * (at > 10)) for at in range(33)]
    assert Survey(Question(rebased, series, 8), simulation.history).tried == [0, 4, 8]


def test_a_search_that_was_killed_is_no_pass_and_goes_on_to_the_same_end():
    truth = factors({6: 1.02, 19: 0.9, 27: 1.009}, {5: "unbuilt", 24: "wrong"})
    whole = Simulation(truth, CI_SUITE[-4:])
    expected = whole.run(0, 32)
    killed = Simulation(truth, CI_SUITE[-4:])
    while not (verdict := killed.run(0, 32, jobs=1)).finished and len(killed.pairs) < 100:
        assert (verdict.exit_code, verdict.headline[:10]) == (2, "UNFINISHED")
    assert (killed.pairs, verdict.steps) == (whole.pairs, expected.steps)


@pytest.mark.parametrize("seed", range(40))
def test_any_history_ends_with_just_its_steps(seed):
    draw = random.Random(seed)
    last = draw.choice((1, 2, 7, 40, 300))
    changes = {draw.randint(1, last): draw.choice((1.03, 1.2, 2)) for _ in range(draw.randrange(4))}
    failures = {draw.randint(0, last): draw.choice(("unbuilt", "wrong", "oom")) for _ in range(draw.randrange(6))}
    truth = factors(changes, failures)
    simulation = Simulation(truth, TWO, seed)
    simulation.run(0, draw.randint(1, last), jobs=draw.randrange(30))
    simulation.machine = simulation.machine.model_copy(update={"card": draw.choice(("first", "second"))})
    verdict = simulation.run(0, last, jobs=200)
    working = [at for at in range(last + 1) if at not in failures]
    expected = [(a, b) for a, b in pairwise(working) if truth(0, a) != truth(0, b)]
    assert verdict.finished
    assert [(before, after) for before, after, *_ in steps(verdict)] == sorted(2 * expected)
    assert verdict.exit_code != 0 or not (expected or last in failures)
