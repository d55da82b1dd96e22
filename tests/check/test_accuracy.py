import pytest
import torch

from fabench.check.accuracy import Oracle, OutputJudge
from fabench.check.bounds import Bounds
from fabench.check.sampling import sample_rows
from fabench.inputs.work import Lengths
from fused_mqa import reference
from tests.gallery.mistaken import unfused
from tests.inputs.cases import LAYOUTS, right_answer, small_inputs


def check(inputs, out):
    return OutputJudge(Oracle(inputs), inputs.case.dtype).check(out)


def e4m3(x):
    scale = x.float().abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("keys", LAYOUTS.values(), ids=LAYOUTS)
def test_a_right_answer_passes_in_every_layout(keys):
    inputs = small_inputs(**keys)
    judge = OutputJudge(Oracle(inputs), inputs.case.dtype)
    result = judge.check(right_answer(inputs))
    assert result.fault is None
    assert 0 < result.errors["rel_error"] < result.errors["worst_row_error"] < judge.tolerance / 4


def test_errors_follow_their_definitions():
    inputs = small_inputs()
    exact = reference.attention(*(x.double() for x in inputs.qkv), causal=True)
    noise = 1e-3 * torch.randn_like(exact)
    assert check(inputs, exact + noise).errors == pytest.approx(
        {
            "rel_error": float(noise.norm() / exact.norm()),
            "worst_row_error": float((noise.norm(dim=-1) / exact.norm(dim=-1)).max()),
            "rmse": float(noise.square().mean().sqrt()),
            "max_error": float(noise.abs().max()),
        }
    )


def test_sampled_rows_estimate_the_error_of_the_whole_output():
    inputs = small_inputs(seq_len=2048, head_dim=64)
    exact = reference.attention(*(x.float() for x in inputs.qkv), causal=True)
    out = reference.attention(*map(e4m3, inputs.qkv), causal=True)
    errors = check(inputs, out).errors
    assert errors["rel_error"] == pytest.approx(float((out - exact).norm() / exact.norm()), rel=0.03)
    assert errors["rmse"] == pytest.approx(float((out - exact).square().mean().sqrt()), rel=0.03)


def test_the_sample_holds_the_ends_and_tile_edges_and_stays_small():
    [sample] = sample_rows([Lengths(131_000, 131_000)])
    assert {0, 63, 64, 127, 128, 130_943, 130_944, 130_999} <= set(sample.rows.tolist())
    assert len(sample.rows) < 300
    assert sample.weights.sum() == 131_000
    sequences = [
        sample.sequence for sample in sample_rows([Lengths(1, 9)] * 501 + [Lengths(1, 1)] + [Lengths(1, 9)] * 499)
    ]
    assert {0, 501, 1000} <= set(sequences)
    assert len(sequences) <= 66


@pytest.mark.parametrize(("inputs", "least", "most"), [("normal", 2**-5, 0.06), ("peaked", 0.2, 0.5)])
def test_the_tolerance_follows_pytorchs_own_error(inputs, least, most):
    inputs = small_inputs(seq_len=700, head_dim=128, dtype="bf16", inputs=inputs)
    judge = OutputJudge(Oracle(inputs), "bf16")
    assert least <= judge.tolerance <= most
    assert judge.check(unfused(*inputs.qkv, True)).fault is None


def test_an_error_far_above_pytorchs_is_wrong_though_it_is_small():
    inputs = small_inputs()
    assert "is off by 0.00" in check(inputs, right_answer(inputs) * 1.008).fault


BROKEN = {
    "zeros": lambda q, k, v: torch.zeros_like(q),
    "no mask": lambda q, k, v: reference.attention(q, k, v),
    "mask off by one": lambda q, k, v: reference.attention(q, k, v, window_size=(-1, 1)),
    "wrong head": lambda q, k, v: reference.attention(q, k.flip(2), v.flip(2), causal=True),
    "no scale": lambda q, k, v: reference.attention(q, k, v, causal=True, softmax_scale=1),
    "last tile lost": lambda q, k, v: reference.attention(q, k, v, causal=True).index_fill(
        1, torch.arange(448, 512), 0
    ),
}


@pytest.fixture(scope="module")
def spiky():
    """Inputs on which rounding to 8 bits alone ruins some rows."""
    inputs = small_inputs(seq_len=512, heads=16, head_dim=64, inputs="outliers", outlier_share=0.02)
    return inputs, Oracle(inputs), tuple(map(e4m3, inputs.qkv))


def test_a_right_fp8_kernel_passes_though_rounding_ruins_its_worst_row(spiky):
    _, oracle, rounded = spiky
    out = reference.attention(*rounded, causal=True).half()
    known = OutputJudge(oracle, "fp8", operands=lambda index: rounded).check(out)
    assert known.errors["worst_row_error"] > 0.5
    assert known.fault is None
    assert known.errors["quant_error"] == pytest.approx(known.errors["rel_error"], rel=0.01)
    assert known.errors["kernel_error"] < 1e-3
    unknown = OutputJudge(oracle, "fp8").check(out)
    assert unknown.fault is None
    assert "quant_error" not in unknown.errors


@pytest.mark.parametrize("kernel", BROKEN.values(), ids=BROKEN)
def test_a_broken_kernel_is_wrong_at_every_precision(spiky, kernel):
    inputs, oracle, rounded = spiky
    assert "the tolerance is" in OutputJudge(oracle, "bf16").check(kernel(*inputs.qkv)).fault
    assert OutputJudge(oracle, "fp8", operands=lambda index: rounded).check(kernel(*rounded)).fault


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_fp8_kernel_is_wrong_without_its_operands(spiky, name):
    _, oracle, rounded = spiky
    assert OutputJudge(oracle, "fp8").check(BROKEN[name](*rounded)).fault


def test_no_share_of_an_fp8_kernels_rows_is_excused(spiky):
    _, oracle, rounded = spiky
    out = reference.attention(*rounded, causal=True)
    out[0, 100:500:20, 3] = out[0, 100:500:20, 12]  # one row in 400 is another head's
    assert "head 3 is off by" in OutputJudge(oracle, "fp8").check(out).fault


def test_a_kernel_that_agrees_with_its_own_broken_rounding_is_wrong(spiky):
    _, oracle, (q, k, v) = spiky
    broken = (q.flip(-1), k, v)
    judge = OutputJudge(oracle, "fp8", operands=lambda index: broken)
    assert "rel_error is" in judge.check(reference.attention(*broken, causal=True)).fault


def test_a_nan_in_a_row_that_is_not_sampled_is_wrong():
    inputs = small_inputs(seq_len=1024)
    out = right_answer(inputs)
    out[0, max(set(range(1024)) - set(sample_rows(inputs.lengths)[0].rows.tolist())), 0, 0] = torch.nan
    result = check(inputs, out)
    assert "NaN" in result.fault
    assert result.errors == {}


def test_the_fault_names_the_row_even_one_that_sees_no_key():
    inputs = small_inputs(q_len=60, batch=2)
    out = right_answer(inputs)
    out[1, 3, 2] = 1
    assert check(inputs, out).fault.startswith("sequence 1, query 3, head 2 is off")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda out: None, "NoneType"), (lambda out: out.transpose(1, 2), "shape"), (lambda out: out.int(), "int32")],
)
def test_what_is_no_output_is_wrong(spoil, words):
    inputs = small_inputs()
    assert words in check(inputs, spoil(right_answer(inputs))).fault


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_row_that_a_sink_leaves_next_to_nothing_is_right_as_zeros(dtype):
    inputs = small_inputs(sinks=True, dtype=dtype)
    inputs.q[0, 0] = -60 * inputs.k[0, 0].repeat_interleave(2, 0)  # against the only key that it sees
    inputs.q[0, 1] = -4 * (inputs.k[0, 0] + inputs.k[0, 1]).repeat_interleave(2, 0)
    out = right_answer(inputs)
    assert not out[0, 0].any()
    assert check(inputs, out).fault is None
    assert Bounds(inputs, dtype).judge(out).fault is None
    assert Bounds(inputs, dtype).judge(out * 1.2).fault
