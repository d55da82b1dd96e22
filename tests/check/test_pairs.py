"""Every two features meet in a case that can tell if one of them is dropped, in any form that a kernel accepts."""

from functools import cache
from itertools import combinations, product

import pytest

from fabench.catalogue.ops import ATTENTION_OPS
from fabench.check.campaign import Campaign
from fabench.check.cases import case_of
from fabench.check.features import FEATURES, features_of
from fabench.check.findings import Finding
from fabench.check.scope import Scope
from fabench.errors import Exit
from fabench.testing import assert_right, cases
from tests.gallery.mistaken import tiled

OPTIONS = {
    "window": "window_size",
    "softcap": "softcap",
    "softmax scale": "softmax_scale",
    "sinks": "sinks",
    "attention chunks": "attention_chunk",
}
# Each with its op, and with how a kernel would see it.
PATHS = {
    "packed": ("prefill", lambda q, k, keywords: "cu_seqlens_k" in keywords),
    "long": ("prefill", lambda q, k, keywords: keywords.get("max_seqlen_k", k.shape[-3]) > 2048),
    "no causal mask": ("prefill", lambda q, k, keywords: not keywords["causal"]),
    "pages": ("decode", lambda q, k, keywords: "page_table" in keywords),
    "e4m3 cache": ("decode", lambda q, k, keywords: "k_descale" in keywords),
    "strides": ("step", lambda q, k, keywords: not q.is_contiguous()),
}


@cache
def pair_cases(op):
    return [case for case in cases(op, dtype="bf16", device="cpu") if case.kind == "pairs"]


@pytest.mark.parametrize(("option", "path"), list(product(OPTIONS, PATHS)))
def test_an_option_that_is_dropped_on_one_path_is_found(option, path):
    op, is_taken = PATHS[path]

    def kernel(q, k, v, **keywords):
        if is_taken(q, k, keywords):
            keywords.pop(OPTIONS[option], None)
        return tiled(q, k, v, **keywords)

    with pytest.raises(AssertionError, match="is off by"):
        for case in pair_cases(op):
            if {option, path} <= features_of(case):
                assert_right(kernel, case=case, device="cpu")


def run(op, accepts=lambda case: True, fails=lambda case: False, **scope):
    """A check of a kernel that is only a rule."""

    def examine(edges):
        return [Finding(e, "unsupported" if not accepts(e) else "wrong" if fails(e) else "ok") for e in edges]

    return Campaign(Scope([op], **scope), "a GPU", examine).run("rule")


def right_together(checkup):
    right = [features_of(each.case) for each in checkup.findings if each.status == "ok"]
    return {frozenset(pair) for features in right for pair in combinations(features, 2)}


@pytest.mark.parametrize("op", [op for op in ATTENTION_OPS if op != "sparse"])
def test_features_that_do_not_exclude_each_other_all_meet(op):
    checkup = run(op)
    names = [each.kind for each in checkup.features if each.kind in FEATURES]
    apart = set(map(frozenset, combinations(names, 2))) - right_together(checkup)
    exclusive = [
        {"causal", "no causal mask"},
        {"causal", "window sides"},
        {"widths", "narrow values", "latent"},
        {"latent", "interleaved cache"},
        {"huge logits", "negative logits", "large values"},
        {"repeated calls", "overlapping calls", "side streams", "graphs"},
        {"unused slots", "a new mix"},
    ]
    assert [pair for pair in apart if not any(pair <= each for each in exclusive)] == []
    assert checkup.pairs[0] == checkup.pairs[1] > 150
    assert all(case_of(each.case.case_id) == each.case for each in checkup.findings)


def narrow(case):
    one_token = all(q == 1 for q, _ in case.lengths)
    return one_token and (case.page_size, case.head_dim, case.dtype, case.head_dim_v) == (64, 64, "bf16", None)


def test_every_feature_is_tried_inside_what_a_kernel_accepts():
    checkup = run("decode", narrow)
    assert "pages of 64; it takes only 1 query for each sequence" in checkup.forms[0]
    tried = {each.kind for each in checkup.features if each.passed}
    assert {"window", "softcap", "sinks", "huge logits", "long", "shared pages", "unused slots", "empty rows"} <= tried
    assert frozenset(["window", "e4m3 cache"]) in right_together(checkup)


def test_a_refused_combination_hides_no_other_pair():
    checkup = run("decode", lambda case: not (case.sinks and case.softcap))
    assert checkup.exit_code == Exit.OK
    assert checkup.pairs[1] - checkup.pairs[0] == 1


@pytest.mark.parametrize("names", [{"window", "pages"}, {"lse", "graphs"}, {"softcap", "bf16"}])
def test_a_failure_is_narrowed_down_to_the_features_that_it_needs(names):
    checkup = run("decode", fails=lambda case: case.kind == "pairs" and names <= features_of(case))
    assert [set(each.kind.split(" + ")) for each in checkup.features if each.failure] == [names]


def test_a_kernel_that_no_hard_case_reached_does_not_pass():
    checkup = run("prefill", lambda case: case.pattern == "normal")
    assert (checkup.statuses["ok"] > 50, checkup.exit_code) == (True, Exit.COULD_NOT_RUN)


def test_a_form_that_fails_is_not_passed_over_for_one_that_works():
    checkup = run("decode", fails=lambda case: case.page_size is None)
    assert [each.kind for each in checkup.features if each.failure] == ["contiguous cache"]


def test_rows_without_keys_are_charged_to_their_own_feature_in_a_narrowed_case_too():
    checkup = run("step", lambda case: case.causal, lambda case: "empty rows" in features_of(case))
    assert [each.kind for each in checkup.features if each.failure] == ["empty rows"]
