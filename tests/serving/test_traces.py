import json
import random

import pytest

from fabench.errors import SuiteError
from fabench.serving import traces
from fabench.serving.schedule import draw_steps, engine_steps
from fabench.serving.traces import TracedRequest, read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 09:00:00.1,4808,10\n2024-01-01 09:00:00.2,31,0\n"
MOONCAKE = "".join(
    json.dumps({"timestamp": 0, "input_length": prompt, "output_length": output, "hash_ids": [0, 1]}) + "\n"
    for prompt, output in ((4808, 10), (31, 0))
)
SAVED = {
    "azure": AZURE.encode(),
    "mooncake": MOONCAKE.encode(),
    "windows": (MOONCAKE + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text": AZURE.replace(",", "\t").encode("utf-16"),
    "old-mac": AZURE.replace("\n", "\r").encode(),
    "german": "sep=;\nZeit für uns;Context Tokens;generatedtokens;\n00:00,1;4.808;10,0;\n;;;\n0;31;0;".encode("cp1252"),
    "formatted": b'Our trace\n\n"output_length", "input_length"\n10, "4,808"\n0.0, 31\n',
}


def saved(tmp_path, data):
    (tmp_path / "trace").write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / "trace"


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_requests(tmp_path, form):
    assert read_trace(saved(tmp_path, SAVED[form])) == [(4808, 10), (31, 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE + "x,many,3\n", r":4: ContextTokens: expected a whole number.*'many'"),
        (AZURE + "x,0,3\n", ":4: ContextTokens"),
        (AZURE + "x,5,-1\n", ":4: GeneratedTokens"),
        (AZURE + "x,5,2.5\n", ":4: GeneratedTokens"),
        (AZURE + "x,99999999,1\n", ":4: .* to 16,777,216"),
        (AZURE + "\nx,4,808,10\n", ":5: this row has 4 cells"),
        (AZURE + "x,5\n", ":4: this row has 2 cells"),
        (AZURE + '"x,5,1\n', ":4: unexpected end"),
        (MOONCAKE + '{"input_length": 5', ":3: .*not one JSON object"),
        (MOONCAKE + '{"input_length": 5}', ":3: expected an object with"),
        (MOONCAKE + '{"input_length": true, "output_length": 1}', ":3: input_length"),
        (MOONCAKE + '{"input_length": 4.808, "output_length": 1}', ":3: input_length"),
        ("prompt,answer\n1,2\n", ":1: .*ContextTokens and GeneratedTokens or input_length"),
        (AZURE.splitlines()[0], "no requests"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, text, message):
    with pytest.raises(SuiteError, match=message):
        read_trace(saved(tmp_path, text))


def test_a_spreadsheets_total_is_no_request(tmp_path):
    assert read_trace(saved(tmp_path, AZURE + "x,1,5\nTotal,4840,15\n")) == [(4808, 10), (31, 0), (1, 5)]


def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_MIB", 1)
    with pytest.raises(SuiteError, match="at most 1 MiB"):
        read_trace(saved(tmp_path, AZURE + " " * 2**20))


def test_the_engine_chunks_prompts_beside_single_tokens():
    requests = [TracedRequest(10, 3), TracedRequest(9, 1), TracedRequest(2, 2)]
    assert list(engine_steps(requests, token_budget=8, max_requests=2)) == [
        ((8, 8),),
        ((2, 10), (6, 6)),
        ((1, 11), (3, 9)),
        ((1, 12), (2, 2)),
        ((1, 3),),
    ]


def test_the_weighted_sample_adds_up_to_the_whole_trace():
    draw = random.Random(0)
    requests = [TracedRequest(int(draw.lognormvariate(7, 1)) + 1, draw.randrange(200)) for _ in range(300)]
    steps = list(engine_steps(requests, 2048, 16))
    assert sum(q for step in steps for q, _ in step) == sum(p + max(0, o - 1) for p, o in requests)

    def time(step):  # not the sampler's own estimate
        return sum(kv * max(1, q / 100) for q, kv in step)

    samples = [draw_steps(requests, 24, 2048, 16, seed) for seed in range(4)]
    assert samples[0] == draw_steps(requests, 24, 2048, 16, 0) != samples[1]
    for sample in samples:
        assert len(sample) <= 24
        assert sum(weight * time(step) for step, weight in sample.items()) == pytest.approx(sum(map(time, steps)), 0.1)
    assert sum(draw_steps(requests[:2], 1000, 2048, 16, 0).values()) == len(list(engine_steps(requests[:2], 2048, 16)))
