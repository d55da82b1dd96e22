import pytest
import torch
from safetensors.torch import save_file

from fabench.check.integrity import fingerprint
from fabench.inputs.generate import make_inputs, outlier_share
from fabench.measure.rotation import Rotation
from fabench.refusals import Unavailable, Unsupported
from tests.inputs.cases import CPU, NO_SUITE, STEP, small_case, small_inputs

MIB = 2**20


def test_inputs_are_seeded_random_normal():
    inputs = small_inputs(seq_len=256)
    assert all(map(torch.equal, inputs.qkv, small_inputs(seq_len=256).qkv))
    assert not torch.equal(inputs.q, small_inputs(seq_len=256, input_seed=1).q)
    assert not torch.equal(inputs.k, inputs.v)
    assert [float(x.float().std()) for x in inputs.qkv] == pytest.approx([1, 1, 1], abs=0.03)
    assert outlier_share(inputs) == 0


def test_outliers_add_a_deviation_of_ten_to_their_share_of_entries():
    normal = small_inputs(seq_len=8192)
    spiked = small_inputs(seq_len=8192, inputs="outliers", outlier_share=0.001)
    for plain, x in zip(normal.qkv, spiked.qkv, strict=True):
        added = (x.float() - plain.float())[x != plain]
        assert len(added) / x.numel() == pytest.approx(0.001, rel=0.15)
        assert float(added.std()) == pytest.approx(10, rel=0.15)
    assert outlier_share(spiked) == pytest.approx(0.00053, rel=0.15)  # P(|N(0, 101)| > 6.3) = 0.53


@pytest.mark.parametrize("keys", [{"kv_len": 64}, {"kv_len": 16384, "head_dim": 128}, {"ragged": True, "kv_len": 512}])
def test_the_sink_draws_most_of_every_row(keys):
    q, k, _ = small_inputs(inputs="sink", q_len=32, batch=2, kv_heads=1, **keys).sequence(1)
    weights = (q[0].float() @ k[0, :, 0].float().T * q.shape[-1] ** -0.5).softmax(-1)[..., 0]
    assert weights.min() > 0.5
    assert weights.median() < 0.98


def test_peaked_logits_have_a_deviation_of_16():
    q, k, _ = small_inputs(inputs="peaked", q_len=32, kv_len=512, kv_heads=1).sequence(0)
    logits = q[0].float() @ k[0, :, 0].float().T * q.shape[-1] ** -0.5
    assert float(logits.std()) == pytest.approx(16, rel=0.05)


def test_pages_are_shuffled_and_hold_the_same_sequences():
    keys = {"op": "decode", "batch": 3, "seq_len": 50, "ragged": True}
    dense, paged = small_inputs(**keys), small_inputs(**keys, page_size=16)
    table = paged.layout["page_table"].flatten().tolist()
    assert sorted(table) == list(range(12)) != table
    assert paged.layout["cache_seqlens"].tolist() == [lengths.kv for lengths in paged.lengths]
    for index in range(3):
        assert all(map(torch.equal, dense.sequence(index), paged.sequence(index)))


def test_a_packed_batch_has_no_padding():
    inputs = small_inputs(batch=4, ragged=True, q_len=24)
    assert inputs.layout["cu_seqlens_q"].diff().tolist() == [lengths.q for lengths in inputs.lengths]
    assert inputs.layout["cu_seqlens_k"][-1] == len(inputs.k) < 4 * 48


@pytest.mark.parametrize(
    "keys", [{"ragged": True, "batch": 2}, {"op": "decode", "page_size": 16}, STEP | {"kv_dtype": "e4m3"}]
)
def test_a_latent_v_is_a_view_of_k_in_every_copy(keys):
    inputs = small_inputs(head_dim_v=24, latent=True, inputs="outliers", outlier_share=0.01, **keys)
    for each in (inputs, inputs.clone()):
        assert (each.v.data_ptr(), each.v.stride(), each.v.shape[-1]) == (each.k.data_ptr(), each.k.stride(), 24)
        _, k, v = each.sequence(0)
        assert torch.equal(k[..., :24], v)


@pytest.fixture
def load(tmp_path):
    def load(tensors, **keys):
        if tensors is not None:
            save_file(tensors, tmp_path / "x.safetensors")
        suite = NO_SUITE.model_copy(update={"folder": tmp_path})
        return make_inputs(suite, small_case(inputs="file:x.safetensors", **keys), CPU)

    return load


def captured():
    return {"q": torch.randn(2, 64, 4, 32), "k": torch.randn(2, 64, 2, 32), "v": torch.randn(2, 64, 2, 32)}


def test_a_file_gives_the_leading_keys_and_the_queries_at_their_end(load):
    tensors = captured()
    inputs = load(tensors, op="decode", q_len=2)
    assert torch.equal(inputs.k, tensors["k"][:1, :48].half())
    assert torch.equal(inputs.q, tensors["q"][:1, 46:48].half())


def test_over_a_cache_a_files_sequences_repeat_and_each_has_the_query_at_its_own_end(load):
    tensors = captured()
    inputs = load(tensors, op="decode", q_len=1, batch=5, ragged=True)
    assert len(set(inputs.lengths)) > 2
    for b, (_, keys) in enumerate(inputs.lengths):
        q, k, _ = inputs.sequence(b)
        assert torch.equal(k[0], tensors["k"][b % 2, :keys].half())
        assert torch.equal(q[0, 0], tensors["q"][b % 2, keys - 1].half())


def test_a_file_needs_no_v_for_a_latent_case(load):
    tensors = {name: x for name, x in captured().items() if name != "v"}
    assert torch.equal(load(tensors, head_dim_v=8, latent=True).v, tensors["k"][:1, :48, :, :8].half())


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        ({}, {"seq_len": 65}, r"is \[2, 64, 4, 32\]"),
        ({}, {"head_dim": 16}, "with that dim"),
        ({"q": torch.zeros(64, 32)}, {}, r"is \[64, 32\]"),
        ({"v": None}, {}, "no tensor named v"),
        ({"k": torch.full((2, 64, 2, 32), 1e6)}, {}, "not finite in fp16"),
    ],
)
def test_a_file_that_does_not_fit_says_why(load, change, keys, words):
    with pytest.raises(Unsupported, match=words):
        load({name: x for name, x in (captured() | change).items() if x is not None}, **keys)


def test_a_missing_or_corrupt_file_is_unavailable(load, tmp_path):
    with pytest.raises(Unavailable, match="no such file"):
        load(None)
    (tmp_path / "x.safetensors").write_text("not tensors")
    with pytest.raises(Unavailable, match=r"cannot read x\.safetensors"):
        load(None)


def test_inputs_rotate_through_twice_the_l2():
    inputs = small_inputs(op="decode", kv_len=1024)
    rotation = Rotation(inputs, l2_bytes=MIB, spare_bytes=64 * MIB)
    copies = rotation.copies(read_bytes=300_000)
    assert len({copy.k.data_ptr() for copy in copies}) == 7
    assert all(fingerprint(copy.tensors) == fingerprint(inputs.tensors) for copy in copies)
    assert len(rotation.copies(read_bytes=150_000)) == 14
    assert rotation.shortfall(150_000) is None


def test_a_warm_l2_takes_one_copy():
    rotation = Rotation(small_inputs(op="decode", l2="warm"), l2_bytes=MIB, spare_bytes=64 * MIB)
    assert (len(rotation.copies(1000)), rotation.shortfall(1000)) == (1, None)


def test_a_rotation_that_memory_cuts_short_says_so():
    rotation = Rotation(small_inputs(op="decode", kv_len=1024), l2_bytes=MIB, spare_bytes=600_000)
    assert len(rotation.copies(MIB // 4)) == 3
    assert "only 0.75 MiB" in rotation.shortfall(MIB // 4)


@pytest.mark.parametrize("shape", [(3,), (64, 128), (5, 67)])
def test_a_fingerprint_sees_one_entry_and_the_order(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()
    nudged = x.clone()
    nudged.view(-1)[-1] *= -1
    prints = [fingerprint([y])[0] for y in (x, nudged, x.flip(0), x[1:], -x)]
    assert len(set(prints)) == 5
    assert fingerprint([x.clone()]) == prints[:1]
