import json

import pytest

from fabench.errors import SuiteError
from fabench.serving import traces
from fabench.serving.traces import load_trace, read_trace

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
    "scientific": b"[export]\nnum_prefill_tokens;num_decode_tokens\n4,808E+03;1E+01\n3.1e1;0\n",
    "array": json.dumps(list(map(json.loads, MOONCAKE.splitlines())), indent=2).encode(),
    "columns": b'{"input_length": [4808, 31], "output_length": [10, 0]}',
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
        (AZURE + "x,1.25E+01,3\n", ":4: ContextTokens"),
        (AZURE + "x,1E+99,3\n", ":4: ContextTokens"),
        (AZURE + "x,5,-1\n", ":4: GeneratedTokens"),
        (AZURE + "x,5,2.5\n", ":4: GeneratedTokens"),
        (AZURE + "x,99999999,1\n", ":4: .* to 16,777,216"),
        (AZURE + "\nx,4,808,10\n", ":5: this row has 4 cells"),
        (AZURE + "x,5\n", ":4: this row has 2 cells"),
        (AZURE + '"x,5,1\n', ":4: unexpected end"),
        (MOONCAKE + '{"input_length": 5', ":3: .*not one JSON object"),
        (MOONCAKE + '{"input_length": 5}', ":3: expected .*Found: 'input_length'"),
        (MOONCAKE + '{"input_length": true, "output_length": 1}', ":3: input_length"),
        (MOONCAKE + '{"input_length": 4.808, "output_length": 1}', ":3: input_length"),
        ("prompt,answer\n1,2\n", ":1: .*ContextTokens and GeneratedTokens; or .*trace_columns.*'prompt', 'answer'"),
        ('{"input_lens": [1, 2], "output_lens": [1]}', "input_lens has 2 entries, and output_lens 1"),
        ("input_lens,output_lens\n0,0\n", "no requests, only 1 failed request"),
        (AZURE.splitlines()[0], "no requests"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, text, message):
    with pytest.raises(SuiteError, match=message):
        read_trace(saved(tmp_path, text))


ROWS = ["9:00,10,4", "9:01,20,2", "9:02,60,3"]


@pytest.mark.parametrize("place", [0, 2, 3])
@pytest.mark.parametrize(
    "row", ["Total,90,9", ",90,9", "Average,30,3", "mean:,30.5,3.25", "Subtotal,30,6", "Grand Total,9E+09,", "Max,60,4"]
)
def test_a_summary_row_is_no_request(tmp_path, row, place):
    text = "\n".join(["time,input_length,output_length", *ROWS[:place], row, *ROWS[place:]])
    trace = load_trace(saved(tmp_path, text))
    assert (trace.requests, trace.summaries) == ([(10, 4), (20, 2), (60, 3)], 1)


def test_a_request_that_only_looks_like_a_summary_stays(tmp_path):
    text = "who,input_length,output_length\nMax,5,1\nMax,5,1\nwhat does it mean,5,1\nqwen-max,5,1\n"
    assert read_trace(saved(tmp_path, text)) == [(5, 1)] * 4
    text = "\n".join(["time,input_length,output_length", *ROWS, "9:03,90,9", "Total,180,18"])
    assert len(read_trace(saved(tmp_path, text))) == 4


@pytest.mark.parametrize(
    "text",
    [
        "Model,Request tokens,Response tokens,Total tokens\na,70,5,75\na,0,0,0\nb,9,0,9\nb,8,1,9\n",
        json.dumps({"completed": 2, "input_lens": [70, 3, 9, 8], "output_lens": [5, 0, 0, 1]}, indent=1),
        "ContextTokens,GeneratedTokens\n70,5\n0,0\n0,3\n8,1\n",
    ],
)
def test_failed_requests_are_left_out_and_counted(tmp_path, caplog, text):
    path = saved(tmp_path, text)
    assert read_trace(path) == [(70, 5), (8, 1)]
    assert load_trace(path).failed == 2
    assert caplog.messages == [f"{path}: read 2 requests, and left out 2 failed requests"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Out;input_length;output_length;In\n2;9;9;7\n", ("in", "out")),
        ("# in,in,out\n1,7,2\n", ("in", "out")),
        ('{"usage": {"in": 7, "out": 2}}', ("usage.in", "usage.out")),
    ],
)
def test_columns_can_be_named(tmp_path, text, columns):
    assert read_trace(saved(tmp_path, text), columns) == [(7, 2)]
    with pytest.raises(SuiteError, match=r"the columns in and gone\. Found: "):
        read_trace(saved(tmp_path, text), ("in", "gone"))


def hashed(*prompts):
    return "\n".join(json.dumps({"input_length": n, "output_length": 2, "hash_ids": ids}) for n, ids in prompts)


@pytest.mark.parametrize("block", [16, 512])
def test_a_prompt_skips_the_blocks_that_an_earlier_one_began_with(tmp_path, block):
    prompts = [(3 * block - 5, [0, 1, 2]), (3 * block, [0.0, 1, 3]), (2 * block, [4, 1]), (3 * block - 5, [0, 1, 2])]
    table = "input_length,output_length,hash_ids\n" + "".join(f'{n},2,"{ids}"\n' for n, ids in prompts)
    for text in (hashed(*prompts), table):
        assert load_trace(saved(tmp_path, text), prefix_caching=True).cached == [0, 2 * block, 0, 3 * block - 6]
        assert load_trace(saved(tmp_path, text)).cached == [0] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE, ":2: prefix_caching needs the column hash_ids"),
        (hashed((1000, [0, 1]), (1000, [0, 1, 2, 3])), ":2: hash_ids: 4 hashes do not fit .* of 512 tokens"),
        (hashed((1000, [0, 1, 2])), ":1: .*power of two"),
        (hashed((1000, [[0], [1]])), ":1: hash_ids: expected a list"),
    ],
)
def test_prefix_caching_needs_a_hash_for_each_block(tmp_path, text, message):
    with pytest.raises(SuiteError, match=message):
        load_trace(saved(tmp_path, text), prefix_caching=True)


def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_MIB", 1)
    with pytest.raises(SuiteError, match="at most 1 MiB"):
        read_trace(saved(tmp_path, AZURE + " " * 2**20))
