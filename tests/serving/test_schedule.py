import random

import pytest

from fabench.serving.schedule import MAX_STEPS, Schedule
from fabench.serving.traces import TracedRequest


def plain_steps(requests, cached, token_budget, max_requests):
    """The engine as docs/serving.md states it, visiting every request in every step."""
    waiting = [
        [done, prompt, prompt + max(0, output - 1)] for (prompt, output), done in zip(requests, cached, strict=True)
    ]
    running = []
    while waiting or running:
        step, budget = [], token_budget
        while budget and len(step) < min(max_requests, len(running) + len(waiting)):
            if len(step) == len(running):
                running.append(waiting.pop(0))
            request = running[len(step)]
            tokens = min(budget, max(1, request[1] - request[0]))
            request[0], budget = request[0] + tokens, budget - tokens
            step.append((tokens, request[0]))
        running = [request for request in running if request[0] < request[2]]
        yield tuple(step)


def test_the_engine_chunks_prompts_beside_single_tokens():
    requests = [TracedRequest(10, 3), TracedRequest(9, 1), TracedRequest(2, 2)]
    assert list(Schedule(requests, token_budget=8, max_requests=2).draw(MAX_STEPS, 0)) == [
        ((8, 8),),
        ((2, 10), (6, 6)),
        ((1, 11), (3, 9)),
        ((1, 12), (2, 2)),
        ((1, 3),),
    ]


def test_the_steps_are_those_of_the_plain_engine():
    draw = random.Random(0)
    for _ in range(200):
        requests = [TracedRequest(draw.randint(1, 20), draw.randrange(12)) for _ in range(draw.randint(1, 25))]
        cached = [draw.choice((0, draw.randrange(prompt))) for prompt, _ in requests]
        limits = draw.randint(1, 30), draw.randint(1, 12)
        steps, schedule = list(plain_steps(requests, cached, *limits)), Schedule(requests, *limits, cached)
        assert list(schedule.draw(MAX_STEPS, 0).items()) == list({step: steps.count(step) for step in steps}.items())
        assert schedule.count_requests(MAX_STEPS, 0) == sum(map(len, steps))


def test_the_weighted_sample_adds_up_to_the_whole_trace():
    draw = random.Random(0)
    requests = [TracedRequest(int(draw.lognormvariate(7, 1)) + 1, draw.randrange(200)) for _ in range(300)]
    steps, schedule = list(plain_steps(requests, [0] * 300, 2048, 16)), Schedule(requests, 2048, 16)

    def time(step):  # not the sampler's own estimate
        return sum(kv * max(1, q / 100) for q, kv in step)

    samples = [schedule.draw(24, seed) for seed in range(4)]
    assert samples[0] == schedule.draw(24, 0) != samples[1]
    for sample in samples:
        assert len(sample) <= 24
        assert sum(weight * time(step) for step, weight in sample.items()) == pytest.approx(sum(map(time, steps)), 0.1)


def test_only_the_first_steps_count():
    assert Schedule([TracedRequest(1, 2**24)], 8, 8).count_requests(2**24, 0) == MAX_STEPS
