"""How the harness calls FA4, FlashInfer and FlexAttention. The first two are stand-ins, and flex is not compiled."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from fabench.check.accuracy import Oracle
from fabench.contenders import fa4, flex, load_contender
from fabench.contenders.flashinfer.backend import Paging
from fabench.contenders.packages import import_peer
from fabench.refusals import Unavailable, Unsupported
from fabench.suite import KernelSpec
from tests.contenders import fake_peers
from tests.contenders.test_peers import results
from tests.inputs.cases import CPU, EXTRAS, LAYOUTS, NO_SUITE, small_inputs

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
CUDA = torch.device("cuda")
CASES = LAYOUTS | EXTRAS | {"softcap": {"softcap": 1.5}, "192-128": {"head_dim": 192, "head_dim_v": 128}}
DECLINED = {
    "fa4": {"chunked", "e4m3-step", "e4m3-vllm-step", "e4m3-decode"},
    "flashinfer": {"chunked", "few-keys", "two-sided-window", "sinks", "e4m3-step", "e4m3-decode"}
    | {"narrow-v", "narrow-v-step", "latent"},
    "flex": {name for name, keys in CASES.items() if keys.keys() & {"page_size", "kv_dtype"}},
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    fake_peers.install(monkeypatch)
    monkeypatch.setattr(flex, "compiled", lambda function, autotune: function)


@pytest.mark.parametrize("layout", CASES)
@pytest.mark.parametrize("name", DECLINED)
def test_every_setting_is_right_with_its_lse_or_the_case_is_declined(name, layout):
    contender, inputs = load_contender(NO_SUITE, name, CUDA), small_inputs(**{"head_dim": 64} | CASES[layout])
    if layout in DECLINED[name]:
        with pytest.raises(Unsupported):
            contender.prepare(inputs)
        return
    assert {result.fault for result in results(contender, inputs)} == {None}
    for settings in contender.candidates(inputs.case):
        if settings.get("backend") != "xqa":  # which has none
            lse = contender.bind_with_lse(contender.prepare(inputs), settings)()[1]
            assert Oracle(inputs).lse_error(inputs.lse_rows(lse)) < 0.02


def test_fa4_is_deterministic_where_asked_and_only_in_backward():
    spec = KernelSpec(name="repeatable", use="fa4", options={"deterministic": True})
    contender = fa4.Fa4(spec, CUDA)
    assert [each["deterministic"] for each in contender.candidates(small_inputs(op="backward").case)] == [True]
    with pytest.raises(Unsupported, match="backward"):
        contender.prepare(small_inputs())


def test_fa4_declines_a_backward_pass_over_shared_heads_of_two_widths():
    error = ValueError("SM90 GQA backward requires head_dim == head_dim_v")
    assert load_contender(NO_SUITE, "fa4", CUDA, "backward").is_refusal(error)


def test_flashinfer_tries_the_backends_that_fit_and_plans_once_for_all_copies():
    contender = load_contender(NO_SUITE, "flashinfer", CUDA)
    cases = {name: small_inputs(**LAYOUTS[name], head_dim=64) for name in ("causal", "paged", "step")}
    tried = {name: [each["backend"] for each in contender.candidates(inputs.case)] for name, inputs in cases.items()}
    assert tried == {
        "causal": ["fa3"],
        "paged": ["fa2", "fa3", "cuda-cores", "xqa"],
        "step": ["fa2", "fa3", "persistent", "xqa"],
    }
    step, settings = cases["step"], {"backend": "fa2"}
    assert contender.planned(step, settings) is contender.planned(step.clone(), settings)


def test_a_contiguous_cache_reaches_flashinfer_and_flex_in_pieces_that_they_can_split():
    inputs = small_inputs(op="decode", seq_len=512, batch=2, head_dim=64)
    paging = Paging.of(inputs)
    assert (paging.offsets.tolist(), paging.page_size) == ([0, 32, 64], 16)
    assert flex.block_mask(inputs).full_kv_num_blocks.tolist() == [[[4]]]


@pytest.mark.parametrize(
    "keys",
    [
        {"q_len": 384},
        {"q_len": 256, "window": 130},
        {"q_len": 512, "causal": False, "attention_chunk": 200},
        {"op": "decode", "q_len": 128, "batch": 3, "ragged": True},
    ],
)
def test_flex_gets_the_blocks_that_pytorch_would_find(keys):
    inputs = small_inputs(seq_len=640, heads=1, kv_heads=1, **keys)
    ours = flex.block_mask(inputs)
    theirs = create_block_mask(ours.mask_mod, inputs.case.batch, None, *ours.seq_lengths, device="cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)


def test_a_missing_or_broken_extra_says_how_to_install_it(tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="GPU"):
        import_peer("flashinfer", "flashinfer", CPU)
    with pytest.raises(Unavailable, match=r"not installed.*\.\[fa4\]"):
        import_peer("no_such_peer.cute", "fa4", CUDA)
    (tmp_path / "broken_peer.py").write_text("import its_compiler")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"does not load.*its_compiler"):
        import_peer("broken_peer", "fa4", CUDA)
