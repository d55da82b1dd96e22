"""`fabench.testing`, as a kernel's own tests use it."""

from unittest import SkipTest

import pytest
import torch

from fabench.errors import FabenchError
from fabench.testing import assert_right, cases
from fused_mqa.reference import attention
from tests.gallery import mistaken


def closure(bug):
    return lambda q, k, v, causal: mistaken.tiled(q, k, v, causal, bug=bug)


def test_a_failure_names_the_smallest_case():
    with pytest.raises(
        AssertionError, match=r"prefill/causal/q=256,kv=256.*\nwrong: the output at sequence 0, query 255"
    ):
        assert_right(closure("skips_one_key"), only="/causal/", dtype=torch.float16, device="cpu")
    assert assert_right(closure(None), only="/causal/", dtype="fp16", device="cpu").statuses["ok"] > 20


def test_a_kernel_that_refuses_everything_fails():
    def declines(q, k, v, **_):
        raise NotImplementedError("not yet")

    with pytest.raises(AssertionError, match=r"NO CASE COULD RUN.*\nnot yet"):
        assert_right(declines, device="cpu")


def test_one_case_is_fitted_to_what_the_kernel_accepts_or_else_skipped():
    kernel = mistaken.only_pages_and_no_maximum
    huge, plain, window = (
        cases("decode", only=text, dtype="bf16")[-1] for text in ("huge-log", "/batches/", "/window/")
    )
    [finding] = assert_right(kernel, case=plain, device="cpu").findings
    assert (finding.case.kind, finding.case.page_size, finding.case.head_dim) == ("batches", 64, 64)
    with pytest.raises(AssertionError, match="NaN"):
        assert_right(kernel, case=huge, device="cpu")
    with pytest.raises(SkipTest, match="window_size"):
        assert_right(kernel, case=window, device="cpu")


def test_cases_have_ids_of_their_own_and_none_of_what_is_skipped():
    found = cases(["prefill", "step"], skip=["window", "sinks+softcap"], device="cpu")
    assert len(set(map(str, found))) == len(found) > 500
    assert not any(case.window is not None or (case.sinks and case.softcap) for case in found)
    with pytest.raises(FabenchError, match="did you mean 'softcap'"):
        cases(skip="sofcap")


def test_a_keyword_that_the_kernel_requires_is_in_every_case():
    def scaled(q, k, v, causal, softmax_scale):
        return attention(q, k, v, causal=causal, softmax_scale=softmax_scale)

    assert assert_right(scaled, only="huge-logits", device="cpu").statuses == {"ok": 8}


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("sinks must have dtype bfloat16", "unsupported"),
        ("This build does not support it", "unsupported"),
        ("index 9", "crashed"),
    ],
)
def test_the_checks_of_an_extension_are_refusals(message, status):
    def kernel(q, k, v, causal, sinks=None):
        if sinks is not None:
            raise RuntimeError(message)
        return attention(q, k, v, causal=causal)

    with pytest.raises(SkipTest if status == "unsupported" else AssertionError, match=message):
        assert_right(kernel, case=cases(only="/sinks/")[0], device="cpu")


def by_rows(q, k, v, causal):
    """Each row in float64 and by itself, which rounds to the same bits in any company."""
    if not causal or q.shape[1] > k.shape[1] or q.shape[1] > 300:
        raise NotImplementedError
    return attention(q.double(), k, v, causal=True).to(q.dtype)


def by_shape(q, k, v, causal):
    return by_rows(q, k, v, causal) * (1 + 2**-10 * (len(q) > 1 or q.shape[1] < k.shape[1]))


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "holds"), [(by_rows, True), (by_shape, False)])
def test_invariance_is_reported_and_fails_nothing(kernel, holds):
    checkup = assert_right(kernel, dtype="fp16", head_dim=16, device="cpu")
    assert {each.name: each.holds for each in checkup.properties} == {
        "batch invariance": holds,
        "chunk invariance": holds,
    }
