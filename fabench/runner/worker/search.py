"""A short timed search for a peer's best settings."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from fabench.contenders import Settings
from fabench.measure.replay import CaptureError, Replay
from fabench.results import MIN_ROUNDS, paired_speedup

_SCREEN_S = 0.002
_FINALISTS = 4
_FINALIST_RATIO = 1.25  # bursts this short differ from a steady load by a tenth or more
_SLOW_CALL_US = 50e3  # a single call is then a fair sample, and more would cost seconds
_TIE_RATIO = 1.005
_TURN_S = 1e-6  # which gives one untimed replay and one timed
_LEAST_REPLAY_US = 1e3  # a graph repeats a shorter call for about so long
_LEAST_FINAL_US = 30e3  # of timed calls, as is the next
_MOST_FINAL_US = 120e3


def best_settings(
    candidates: Sequence[Settings], replay_of: Callable[[Settings], Replay], is_right: Callable[[Any], bool]
) -> Settings:
    """The fastest candidate whose output is right. Those that raise are skipped.

    Where none is right, the first that ran is returned, to be found wrong; where none ran, the first's error is raised.
    """
    if len(candidates) == 1:
        return candidates[0]
    errors: list[Exception] = []
    wrong: list[int] = []
    finalists: list[tuple[float, int, Replay]] = []
    for index, settings in enumerate(candidates):
        try:
            replay = replay_of(settings)
            call_us = replay.time_slice(0)
            if call_us < _SLOW_CALL_US:  # a graph's first replay also uploads it
                call_us = replay.time_slice(_SCREEN_S)
        except CaptureError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        if is_right(replay.out):
            finalists = sorted([*finalists, (call_us, index, replay)])[:_FINALISTS]
        else:
            wrong.append(index)
    if finalists:
        return candidates[_winner([entry for entry in finalists if entry[0] <= _FINALIST_RATIO * finalists[0][0]])]
    if wrong:
        return candidates[wrong[0]]
    raise errors[0]


def _winner(finalists: list[tuple[float, int, Replay]]) -> int:
    times = {index: call_us for call_us, index, _ in finalists}
    if len(finalists) > 1 and finalists[0][0] < _SLOW_CALL_US:
        times = _alternate({index: replay for _, index, replay in finalists})
    return min(index for index, time in times.items() if time <= _TIE_RATIO * min(times.values()))


def _alternate(replays: dict[int, Replay]) -> dict[int, float]:
    """Times relative to each other, of those that are not clearly slower than another.

    The GPU's clock drifts by more than the candidates differ. So they take turns replay by replay, and only times
    of one round are compared.
    """
    samples: dict[int, list[float]] = {index: [] for index in replays}
    spent_us, rounds = 0.0, 0
    while True:
        for index in list(samples)[:: -1 if rounds % 2 else 1]:
            samples[index].append(replays[index].time_slice(_TURN_S))
            spent_us += max(samples[index][-1], _LEAST_REPLAY_US)
        rounds += 1
        if rounds % 2 or rounds < MIN_ROUNDS or spent_us < _LEAST_FINAL_US:
            continue
        means = list(map(statistics.geometric_mean, zip(*samples.values(), strict=True)))
        times = {index: statistics.median(map(float.__truediv__, own, means)) for index, own in samples.items()}
        leader = samples[min(times, key=times.__getitem__)]
        ratios = {index: paired_speedup(own, leader) for index, own in samples.items()}
        close = {index: ratio for index, ratio in ratios.items() if ratio and (ratio.low or 0) <= _TIE_RATIO}
        is_settled = all((ratio.high or 0) <= _TIE_RATIO for ratio in close.values())
        if is_settled or spent_us >= _MOST_FINAL_US:
            return {index: times[index] for index in close}
        samples = {index: samples[index] for index in close}
